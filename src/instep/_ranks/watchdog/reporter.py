"""Watch the ranks of one host, and do there what the supervisor asks."""

import os
import re
import signal
import socket
import time
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import psutil

from instep._ranks.watchdog import stacks
from instep._ranks.watchdog import status_page as fields
from instep._ranks.watchdog.link import Link, Message
from instep._ranks.watchdog.status import Status
from instep._ranks.watchdog.status_page import StatusPage
from instep._ranks.watchdog.torch_distributed.reader import Reader


def report_interval(size: int, statuses: Iterable[Status], stall_timeout: float) -> float:
    """Seconds between reports. They are fewer in a patient job, and in a large one."""
    timeout = max(status.stall_timeout for status in statuses) or stall_timeout
    return min(1.0, max(0.2, min(0.5, timeout / 20), size / 1000))


class Reporter:
    def __init__(self, page: StatusPage, pids: dict[int, int], link: Link) -> None:
        self.page, self.pids, self._link = page, pids, link
        self.ended: dict[int, tuple[float, int | None, bool]] = {}
        self._host = socket.gethostname()
        # Readings from the last few seconds: an older kill on this host was some other process's.
        self._kills_for_memory = deque([_out_of_memory_kills()], maxlen=15)
        self._processes: dict[int, psutil.Process] = {}
        self._peaks: dict[int, int] = {}
        self._torch = {rank: Reader(page.folder, rank) for rank in pids}

    def note_exit(self, rank: int, code: int | None) -> None:
        for_memory = code in (None, -signal.SIGKILL) and _out_of_memory_kills() > self._kills_for_memory[0]
        self.ended.setdefault(rank, (time.time(), code, for_memory))

    def report(self) -> list[Status]:
        self._kills_for_memory.append(_out_of_memory_kills())
        statuses = [self._status(rank) for rank in self.pids]
        self._link.send("statuses", statuses=[vars(status) for status in statuses])
        return statuses

    def obey(self, message: Message) -> None:
        if message["kind"] == "stacks":
            dumps = self._stacks([rank for rank in message["ranks"] if rank in self.pids], message["wake"])
            self._link.send("stacks", stacks=dumps, logs=self.page.read("logs"))

    def _status(self, rank: int) -> Status:
        record = self.page.record(rank)
        # In this order, a rank that moves on meanwhile cannot seem to have skipped or abandoned a collective.
        finished, entered, left = (
            bool(record[fields.FINISHED]),
            int(record[fields.ENTERED]),
            int(record[fields.LEFT]),
        )
        status = Status(
            rank, self._host, int(record[fields.PID]) or self.pids[rank], entered=entered, left=left
        )
        if record[fields.PID]:
            status.joined, status.finished, status.call = True, finished, self.page.call(rank, entered)
            status.heartbeat, status.progress = int(record[fields.HEARTBEAT]), int(record[fields.PROGRESS])
            status.step = int(record[fields.STEP]) if record[fields.STEP] >= 0 else None
            status.stall_timeout, status.handling_stop = (
                record[fields.TIMEOUT],
                record[fields.HANDLING_STOP] > 0,
            )
        if rank in self.ended:
            status.ended, status.exit_code, status.out_of_memory = self.ended[rank]
        else:
            with suppress(psutil.Error, AttributeError):
                if status.pid not in self._processes:
                    self._processes[status.pid] = psutil.Process(status.pid)
                process = self._processes[status.pid]
                status.stopped = process.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
                if not status.waiting:
                    self._peaks[rank] = max(self._peaks.get(rank, 0), process.memory_info().rss)
                    counters = process.io_counters()
                    moved = counters.read_chars + counters.write_chars + counters.read_bytes
                    status.mebibytes = (moved + self._peaks[rank]) >> 20
        error = self.page.read(f"error-{rank}")
        status.torch = self._torch[rank].take()  # After the error, so that it has the call that raised.
        status.progress += status.torch["issued"] if status.torch else 0
        status.named = self.page.read(f"named-{rank}")  # After the error, before which it is posted.
        # Under a wrapper script, a Python that failed may be one whose failure the script handles.
        if error and (error["pid"] in (status.pid, self.pids[rank]) or status.exit_code):
            explained = self.page.read(f"explained-{rank}")  # See Group.explain.
            status.error = error | explained if explained and explained["text"] in error["text"] else error
        return status

    def _stacks(self, ranks: list[int], wake: bool) -> dict[int, str]:
        """A dead rank's is what it wrote as it crashed. With `wake`, a stopped rank is let run to answer."""
        paths = {rank: self.page.folder / f"stack-{rank}" for rank in ranks}
        asked = []
        for rank in ranks:
            if rank not in self.ended and not self.page.record(rank)[fields.FINISHED]:
                with suppress(OSError, ValueError):
                    pid = int((self.page.folder / f"pid-{rank}").read_text())
                    stacks.ask(pid, paths[rank])
                    if wake:  # It must not run on as if nothing had happened.
                        self.page.record(rank)[fields.ALARM] = fields.VERDICT_COMING
                        os.kill(pid, signal.SIGCONT)
                    asked.append(rank)
        return stacks.collect(paths, asked)


def _out_of_memory_kills() -> int:
    """The kernel's count for the whole host, which includes kills for a control group's limit."""
    with suppress(OSError):
        if count := re.search(r"^oom_kill (\d+)", Path("/proc/vmstat").read_text(), flags=re.MULTILINE):
            return int(count[1])
    return 0
