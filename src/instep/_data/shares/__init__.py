"""Data too large for one process: each rank reads and holds some of its series."""
