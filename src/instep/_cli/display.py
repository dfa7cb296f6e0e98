"""Show the library's log records on stderr."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def showing_logs() -> Iterator[None]:
    logger = logging.getLogger("instep")
    handler = logging.StreamHandler()
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
