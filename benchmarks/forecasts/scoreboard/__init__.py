"""The scoreboard's tasks, scores and contenders. It runs in the rivals' environments too."""
