"""When rows happen: what a column of times means, its zone, and the step between rows."""
