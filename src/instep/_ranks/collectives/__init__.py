"""Carry a collective: number it, check it against the other ranks', and send it through a backend."""
