"""Results in the user's own terms: as a table, a frame or a file."""
