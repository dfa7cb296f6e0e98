"""Stream Parquet to any number of ranks: equal steps, each row once, and the same global batches."""

from instep.loader._loader import Loader

__all__ = ["Loader"]
