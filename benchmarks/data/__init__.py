"""Reading and loading data."""
