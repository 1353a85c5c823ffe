"""The attention, MoE and linear-attention functions that we register with transformers."""
