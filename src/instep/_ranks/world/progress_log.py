"""Progress travels as log records, so that it reaches a display wherever the log does."""

import logging
from time import monotonic

PROGRESS_LOGGER = "instep.progress"
_logger = logging.getLogger(PROGRESS_LOGGER)
_next_report = 0.0


def progress(done: float, total: float, text: str = "") -> None:
    """Say how far the job is. Call it as often as you like: ten reports a second get through."""
    global _next_report
    if (now := monotonic()) >= _next_report or done >= total:
        _next_report = now + 0.1
        _logger.debug(
            "%s (%s of %s)", text, done, total, extra={"progress": (float(done), float(total), text)}
        )
