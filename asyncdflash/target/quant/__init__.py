"""Loading quantised checkpoints without expanding their weights."""
