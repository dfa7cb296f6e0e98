"""What is run: the parameters, the built-in workloads, and the sizes that follow from them."""
