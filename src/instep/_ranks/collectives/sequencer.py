"""Number each collective, make sure that all ranks mean the same one, and book its time.

On one host the status page does it all: of two ranks that disagree, the later sees the earlier's call before
it sends a byte, and everyone can see when the last rank arrived. Across hosts, a new name, dtype or shape is
first compared through the store. Known calls and arrival times are compared in batches.
"""

import threading
from collections.abc import Callable
from time import perf_counter
from typing import Any, NoReturn

from instep._base.errors import InstepError, RankError
from instep._ranks.accounting.clock import PhaseClock
from instep._ranks.collectives.transport import Transport
from instep._ranks.watchdog.client import WatchdogClient
from instep._ranks.watchdog.status_page import ALARM, ENTERED, LEFT

_BATCH = 64
_MOST_KNOWN = 4096
_NO_DIGITS = str.maketrans("", "", "0123456789")  # A name such as "step 212" is not new at each step.


class Sequencer:
    """Runs one collective at a time, from any thread. All ranks must call in the same order."""

    transport: Transport
    address: str  # Where the other ranks reach this one.

    def __init__(self, watchdog: WatchdogClient, clock: PhaseClock, size: int) -> None:
        self._watchdog, self._clock, self._size = watchdog, clock, size
        self.sequence = int(watchdog.record[ENTERED])
        self.spans_hosts = len(watchdog.page.ranks) < size
        self.store: Any = None
        self.host_offset = 0.0  # Added to this host's perf_counter, it gives that of rank 0's host.
        self._lock = threading.RLock()
        self._known: set[str] = set()
        self._unsettled: list[tuple[int, str, int, float, float, float, list[Any] | None]] = []

    def run(self, name: str, what: str, action: Callable[..., Any], *args: Any, settle: bool = False) -> Any:
        """`what` describes the call in words, with all that must be the same on every rank."""
        watchdog, clock = self._watchdog, self._clock
        page, call = watchdog.page, f"{what}\t{name}"
        with self._lock:
            if watchdog.record[ALARM]:
                watchdog.check()
            start = perf_counter()
            sequence = self.sequence = self.sequence + 1
            checksum = page.post(watchdog.rank, sequence, call, start)
            if page.last_arrival(sequence, checksum) is None:
                self._mismatch(sequence, {})
            if clock.nvtx:
                clock.nvtx.range_push(name)
            try:
                if self.spans_hosts and self.store:
                    signature = what + name.translate(_NO_DIGITS)
                    if signature not in self._known:
                        self._introduce(sequence, signature, call)
                result = action(*args)
                end, arrival = perf_counter(), page.last_arrival(sequence, checksum)
                if arrival is None:
                    self._mismatch(sequence, {})
                arrival = min(max(arrival, start), end)
                span = clock.book_collective(name, start, arrival, end)
                if self.spans_hosts:
                    self._unsettled.append((sequence, call, checksum, start, arrival, end, span))
                    if settle or len(self._unsettled) == _BATCH:
                        self._settle()
            except InstepError:
                raise
            except (RuntimeError, OSError) as error:
                watchdog.fail(error, consequence=True)
            finally:
                if clock.nvtx:
                    clock.nvtx.range_pop()
            watchdog.record[LEFT] = sequence
            return result

    def close(self) -> None:
        if hasattr(self, "transport"):
            self.transport.close()
            self.store = None

    def _introduce(self, sequence: int, signature: str, call: str) -> None:
        """gloo aborts the process when sizes differ, so no rank goes ahead until all have agreed."""
        key, rank = f"call/{sequence}", self._watchdog.rank
        first_rank, _, first = self.store.compare_set(key, "", f"{rank} {call}").decode().partition(" ")
        if first != call:
            self._mismatch(sequence, {int(first_rank): first})
        if self.store.add(f"{key}/count", 1) == self._size:
            self.store.set(f"{key}/agreed", "1")
        pause, agreed = threading.Event(), [f"{key}/agreed"]
        began = perf_counter()
        while not self.store.check(agreed):
            self._watchdog.check()
            pause.wait(min(0.05, 1e-4 + (perf_counter() - began) / 10))
        if len(self._known) == _MOST_KNOWN:
            self._known.clear()
        self._known.add(signature)

    def _settle(self) -> None:
        """One small reduction tells when the last rank on any host arrived, and whether names differed."""
        import numpy as np

        began, batch, self._unsettled = perf_counter(), self._unsettled, []
        table = np.zeros((_BATCH, 3))
        table[: len(batch)] = [(start + self.host_offset, code, -code) for _, _, code, start, *_ in batch]
        self.transport.allreduce(table, "max")
        for (sequence, call, _, _, known, end, span), (last, highest, lowest) in zip(
            batch, table.tolist(), strict=False
        ):
            if highest != -lowest:
                self._mismatch(sequence, {self._watchdog.rank: call})
            arrival = min(max(last - self.host_offset, known), end)
            self._clock.rebook_as_wait(arrival - known)
            if span:
                span[-1] = arrival
        self._clock.book_collective("settle", began, began, perf_counter())

    def _mismatch(self, sequence: int, calls: dict[int, str]) -> NoReturn:
        page = self._watchdog.page
        calls |= {rank: call for rank in page.ranks if (call := page.call(rank, sequence))}
        error = RankError(f"ranks entered different collectives: {calls}")
        self._watchdog.fail(error, sequence=sequence, calls=calls)
