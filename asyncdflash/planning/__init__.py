"""Estimates that need no weights: device placement, memory, time and served speed."""
