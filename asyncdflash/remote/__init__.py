"""Everything behind `target.server` and `generate.server`."""
