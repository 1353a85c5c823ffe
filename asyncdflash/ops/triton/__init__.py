"""The Triton kernels. `ops.kernels` imports each at its first call."""
