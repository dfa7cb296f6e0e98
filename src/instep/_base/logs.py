"""Take a module's log records, where its work is a step in another job and would only confuse the user."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def withheld(module: str, *, only_repeats: bool = False) -> Iterator[list[str]]:
    """Yields the messages that `module` logs meanwhile. They reach no handler, or each does so once."""
    messages: list[str] = []

    def take(record: logging.LogRecord) -> bool:
        passes = only_repeats and record.getMessage() not in messages
        messages.append(record.getMessage())
        return passes

    logging.getLogger(module).addFilter(take)
    try:
        yield messages
    finally:
        logging.getLogger(module).removeFilter(take)
