"""Training: the step loop, the loss, the optimizer, checkpoints and live samples."""
