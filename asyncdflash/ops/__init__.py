"""Attention, logits and FP8 products, for the target and the drafter alike."""
