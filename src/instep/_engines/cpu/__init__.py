"""The fast engines for the CPU."""
