"""What runs in a task: joining the ranks, keeping the rows, fitting and predicting."""
