"""Loading quantised checkpoints without dequantising their weights."""
