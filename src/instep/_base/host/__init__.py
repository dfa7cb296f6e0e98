"""What this process has of its host: cores, memory, OpenMP's threads and signals."""
