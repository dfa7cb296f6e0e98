"""Synthetic data in the layouts of real data, at any size and with no download."""
