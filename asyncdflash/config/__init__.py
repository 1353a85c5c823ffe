"""The settings' schema, and the sources of their values."""
