"""How good a forecaster is, and how far to trust it."""
