"""The import paths that Horovod's users know."""
