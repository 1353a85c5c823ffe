"""The Triton kernels and their launchers. Each module is imported at its first call."""
