"""Checkpoints: what one holds and how it is written, finding one, and the rules of resuming."""
