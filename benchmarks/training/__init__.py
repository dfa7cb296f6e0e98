"""Speed and memory of training and serving."""
