"""Where data lies: files, archives and URLs."""
