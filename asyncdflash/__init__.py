"""Train a DFlash drafter for a language model, in one process."""
