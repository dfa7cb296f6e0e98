"""What each rank does: read ahead, sleep for a step, meet the others, save and load."""
