"""The poles of a linear system, from noisy records of it. NumPy and SciPy only.

A record is a list of pieces, each (rows, channels), scaled so that every channel's noise is about 1.
"""
