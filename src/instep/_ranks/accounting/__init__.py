"""Where a rank's time, memory and energy go."""
