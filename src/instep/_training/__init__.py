"""The one step loop, with its sums, precision and checkpoints. It knows nothing of models or data."""
