"""A run's folder: the name of each file, atomic writes, and migrations of old formats."""
