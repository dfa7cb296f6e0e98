"""Where large arrays live while they are read, and afterwards."""
