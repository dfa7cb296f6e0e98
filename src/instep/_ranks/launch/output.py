"""Write each rank's log, and pass on what the user should see."""

import json
import logging
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from instep._ranks.launch.forked import RECORD_MARK
from instep._ranks.world.rank_log import LINE, open_log

# Given the rank, the stream (1 or 2) and a line with its ending.
Echo = Callable[[int, int, str], None]
_LONGEST_LINE = 1 << 20


class Output:
    def __init__(self, logs: Path, size: int, echo: Echo | None) -> None:
        self._logs, self._echo = logs, echo
        self._partial: dict[tuple[int, int], bytes] = {}
        self.last_errors = [deque[str](maxlen=3) for _ in range(size)]
        for rank in range(size):
            open_log(logs / f"rank-{rank}.log").close()

    def take(self, rank: int, stream: int, data: bytes) -> None:
        lines = (self._partial.pop((rank, stream), b"") + data).splitlines(keepends=True)
        if not lines[-1].endswith((b"\n", b"\r")) and len(lines[-1]) < _LONGEST_LINE:
            self._partial[rank, stream] = lines.pop()
        # Opened each time, so that a thousand ranks do not need a thousand descriptors.
        if text := "".join(self._pass_on(rank, stream, line) for line in lines):
            self.note(rank, text)

    def note(self, rank: int, text: str) -> None:
        with (
            suppress(OSError),
            (self._logs / f"rank-{rank}.log").open("a", encoding="utf-8", errors="replace") as log,
        ):
            log.write(text)

    def flush(self) -> None:
        for rank, stream in list(self._partial):
            self.take(rank, stream, b"\n")

    def _pass_on(self, rank: int, stream: int, line: bytes) -> str:
        """Returns what belongs in the log."""
        printed, _, fields = line.partition(RECORD_MARK)
        text = printed.decode(errors="replace")
        if text and self._echo:
            self._echo(rank, stream, text)
        if stream == 2 and text.strip():
            self.last_errors[rank].append(text.rstrip()[:300])
        try:
            record = logging.makeLogRecord(json.loads(fields)) if fields else None
        except ValueError:  # Another thread printed into the middle of it.
            return text + fields.decode(errors="replace")
        if record is None:
            return text
        logger = logging.getLogger(record.name)
        if rank == 0 and logger.isEnabledFor(record.levelno):
            logger.handle(record)
        return text if getattr(record, "progress", None) else f"{text}{LINE.format(record)}\n"
