"""A target's images: its vision tower, and how the results enter its language model."""
