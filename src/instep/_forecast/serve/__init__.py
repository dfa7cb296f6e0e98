"""A stored run in use."""
