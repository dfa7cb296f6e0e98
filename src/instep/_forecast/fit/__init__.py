"""From a problem to a stored run, on any number of ranks."""
