"""Copy what this process logs and prints to its rank's log, where no launcher of ours does so."""

import logging
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import Any, TextIO

from instep._base.files import writing
from instep._base.spelling import setting

LINE = logging.Formatter("%(asctime)s %(levelname)s %(message)s")


class _Tee:
    def __init__(self, stream: TextIO, log: TextIO, quiet: bool) -> None:
        self._stream, self._log, self._quiet = stream, log, quiet

    def write(self, text: str) -> int:
        # A library may keep this object after the log is closed, and a full disk must not stop a print.
        with suppress(OSError, ValueError):
            self._log.write(text)
        return len(text) if self._quiet and not self._log.closed else self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def open_log(path: Path) -> TextIO:
    with writing(path, setting("out")):
        return path.open("a", buffering=1, encoding="utf-8", errors="backslashreplace")


@contextmanager
def logging_to(path: Path, *, quiet: bool) -> Iterator[None]:
    """With `quiet`, the log is the only place that it goes, so that one rank speaks for the job."""
    logger, log = logging.getLogger("instep"), open_log(path)
    handler = logging.StreamHandler(log)
    handler.setFormatter(LINE)
    handler.setLevel(logging.INFO)
    before = logger.handlers, logger.level, logger.propagate
    # With our handler in place, logging would no longer fall back on printing warnings.
    fallback = [] if logger.hasHandlers() or not logging.lastResort else [logging.lastResort]
    logger.handlers = [handler] if quiet else [*logger.handlers, *fallback, handler]
    logger.propagate &= not quiet
    logger.setLevel(min(logger.getEffectiveLevel(), logging.INFO))
    out: Any = _Tee(sys.stdout, log, quiet)
    err: Any = _Tee(sys.stderr, log, quiet)
    try:
        with redirect_stdout(out), redirect_stderr(err):
            yield
    except Exception as error:
        with suppress(OSError):
            log.write(
                "".join(
                    traceback.format_exception(
                        error.__context__ if error.__suppress_context__ and error.__context__ else error
                    )
                )
            )
        raise
    finally:
        logger.handlers, level, logger.propagate = before
        logger.setLevel(level)
        with suppress(OSError):
            log.close()
