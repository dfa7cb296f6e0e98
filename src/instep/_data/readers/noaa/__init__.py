"""NOAA's hourly station files."""
