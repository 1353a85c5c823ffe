"""Threads, streams and CUDA graphs. Nothing here knows of DFlash."""
