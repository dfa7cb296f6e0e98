"""Show the library's log records and progress on stderr."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from time import monotonic
from typing import Any

_SECONDS_BETWEEN_LINES = 10.0


class _Display(logging.StreamHandler):
    """One bar on a terminal, below the log's lines. Elsewhere, a plain line now and then."""

    def __init__(self) -> None:
        super().__init__(sys.stderr)
        self._bar: Any = None
        self._last_line = monotonic()

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):  # A closed pipe must not end the job.
            if progress := getattr(record, "progress", None):
                (self._draw if self.stream.isatty() else self._mention)(*progress)
            elif self._bar is not None:
                self._bar.write(self.format(record), file=self.stream)
            else:
                self._line(self.format(record))

    def close(self) -> None:
        self._clear()
        super().close()

    def _draw(self, done: float, total: float, text: str) -> None:
        if self._bar is not None and (done >= total or done < self._bar.n or total != self._bar.total):
            self._clear()
        if done >= total:
            return
        if self._bar is None:
            from tqdm import tqdm

            tqdm.monitor_interval = 0
            tqdm.set_lock(self.lock)  # Its own is a semaphore, which is reported as leaked after a kill.
            layout = "{desc} {percentage:3.0f}%|{bar}| {elapsed}<{remaining}"
            self._bar = tqdm(
                total=total,
                initial=done,
                desc=text,
                file=self.stream,
                leave=False,
                dynamic_ncols=True,
                bar_format=layout,
            )
        self._bar.n, self._bar.desc = done, text
        self._bar.refresh()

    def _mention(self, done: float, total: float, text: str) -> None:
        if done < total and monotonic() - self._last_line > _SECONDS_BETWEEN_LINES:
            self._line(f"{text} ({done / total:.0%})".strip())

    def _line(self, text: str) -> None:
        self._last_line = monotonic()
        print(text, file=self.stream, flush=True)

    def _clear(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None


@contextmanager
def showing_logs() -> Iterator[None]:
    logger, progress, display = logging.getLogger("instep"), logging.getLogger("instep.progress"), _Display()
    levels = logger.level, progress.level
    logger.addHandler(display)
    logger.setLevel(logging.INFO)
    progress.setLevel(logging.DEBUG)
    try:
        yield
    finally:
        logger.removeHandler(display)
        logger.setLevel(levels[0])
        progress.setLevel(levels[1])
        display.close()
