"""The command line: parse, call the library, print. Each command is one module."""
