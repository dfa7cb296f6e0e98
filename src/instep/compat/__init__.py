"""Other libraries' interfaces, on instep's ranks."""
