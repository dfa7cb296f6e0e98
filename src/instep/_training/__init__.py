"""The step loop, precision and checkpoints that every kind of training shares."""
