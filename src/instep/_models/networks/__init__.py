"""The models that learn by gradient steps, as plain modules."""
