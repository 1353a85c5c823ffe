"""What a person sees of a run. Everything here consumes events."""
