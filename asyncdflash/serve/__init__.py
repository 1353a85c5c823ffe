"""Serving a drafter: what each runtime supports, its commands, and how fast it will be."""
