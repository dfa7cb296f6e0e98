"""The parts of k-means: starting centres, Lloyd's iteration and the search for the nearest centre."""
