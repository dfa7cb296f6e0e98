"""Keeping ranks in step, and accounting for their time."""
