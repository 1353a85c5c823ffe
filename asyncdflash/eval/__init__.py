"""Evaluation: speculative decoding, and its statistics."""
