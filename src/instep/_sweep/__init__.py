"""Grids of training runs: plan them, run them here or on Slurm, and compare and project them."""
