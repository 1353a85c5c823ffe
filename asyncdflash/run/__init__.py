"""A whole run: the coordinator, the order of the stages, the run's folder and its report."""
