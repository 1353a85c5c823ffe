"""Regeneration: the target rewrites the replies, here or on a server."""
