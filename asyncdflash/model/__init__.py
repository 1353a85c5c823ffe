"""The target, the drafter, their loss and their decoding: plain synchronous PyTorch."""
