"""A user's PyTorch or Keras model, and its rows, as the shared loop wants them."""
