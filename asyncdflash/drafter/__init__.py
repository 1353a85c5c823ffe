"""The drafter: its layers, one file for each variant, its config and its export."""
