"""What a record says about the system behind it: its modes."""
