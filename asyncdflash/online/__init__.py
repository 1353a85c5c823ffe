"""Following a running server: pushing drafters into it, and the proxy that trains on its traffic.

The proxy's own process never imports torch. Its trainer is a child process.
"""
