"""The commands that train a forecaster or use one."""
