"""The ways to compute a model. Each stands beside the plain module that it must equal."""
