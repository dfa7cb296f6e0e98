"""The user's data as blocks of rows, and passes over them."""
