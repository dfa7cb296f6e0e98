"""The problem, stated once: roles, sizes, folds, and the table that every model reads."""
