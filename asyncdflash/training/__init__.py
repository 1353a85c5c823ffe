"""What the executors do in a step, and what is kept of it."""
