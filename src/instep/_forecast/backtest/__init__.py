"""Forecasts from past origins, each from its own past alone."""
