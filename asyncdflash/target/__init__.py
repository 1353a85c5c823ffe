"""The frozen target: loading, taps, attention and decoding."""
