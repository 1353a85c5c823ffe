"""Attention, recurrences, logits and FP8 matmuls, for the target and the drafter alike."""
