"""Reading what earlier releases stored: one module for each kind of file.

Other code sees only today's formats.
"""
