"""From users' files to packed rows."""
