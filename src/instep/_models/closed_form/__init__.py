"""The models that are solved from sums, which add up over ranks."""
