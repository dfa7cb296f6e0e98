"""Many processes as one job: each rank's world, the watchdog over them, and their launcher."""
