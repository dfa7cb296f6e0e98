"""Forecasts from stored arrays, written for NumPy and torch alike. Nothing here imports torch."""
