"""From a window of rows to one rank's batches."""
