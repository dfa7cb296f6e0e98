"""Accuracy of forecasts, modes and events, beside the rivals'."""
