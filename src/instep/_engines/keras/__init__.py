"""The Keras twins of the built-in networks."""
