"""The object through which a rank talks to the others and accounts for its time."""

import json
import os
import signal
import socket
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from time import perf_counter
from typing import Any

from instep._base.errors import InputError, listing, suggest
from instep._base.host.machine import seconds_without_core
from instep._base.host.signals import catching
from instep._ranks.accounting.clock import Phase, PhaseClock
from instep._ranks.accounting.meters import EnergyMeter, gpu_joules, peak_rss_bytes
from instep._ranks.accounting.trace import Trace
from instep._ranks.collectives import values
from instep._ranks.collectives.sequencer import Sequencer
from instep._ranks.collectives.transport import OPS, gather_uneven
from instep._ranks.watchdog.status_page import HANDLING_STOP, PROGRESS, STEP
from instep._ranks.watchdog.wording import name_ranks
from instep._ranks.world.environment import Placement

_SPANS_IN_A_JOB = 100_000


class World:
    """This rank's place in the job, and its collectives. Get it from `instep.init()`.

    Every rank must call the same collectives in the same order, with the same name, dtype and shape. If one
    does not, the job ends with a message that says which rank, and where.
    """

    def __init__(
        self,
        place: Placement,
        threads: int,
        backend: str,
        device: str,
        clock: PhaseClock,
        calls: Sequencer | None,
    ) -> None:
        self.rank, self.size = place.rank, place.size
        self.local_rank, self.local_size = place.local_rank, place.local_size
        self.host, self.threads, self.backend, self.device = socket.gethostname(), threads, backend, device
        self.stop_requested = False
        self._clock, self._calls, self._record = clock, calls, clock.record
        self._jobs = 0
        self._start_meters()

    def __repr__(self) -> str:
        return f"World(rank={self.rank}, size={self.size}, backend={self.backend!r}, device={self.device!r})"

    @property
    def step(self) -> int | None:
        """The step that failure messages give. Setting it counts as progress."""
        return None if self._record[STEP] < 0 else int(self._record[STEP])

    @step.setter
    def step(self, step: int | None) -> None:
        self._record[STEP] = -1 if step is None else step
        self._record[PROGRESS] += 1

    def allreduce(self, x: Any, name: str = "allreduce", op: str = "sum") -> Any:
        """The sum, mean, min, max or product of every rank's tensor, array or number. `x` is not changed."""
        _check_op(op)
        buffer = values.copy_of(x, name)
        what = f"allreduce ({op}) of {values.describe(buffer)}"
        working, final = values.reduction_dtypes(buffer, op, name)
        buffer = values.cast(buffer, working)
        self._reduce(values.as_real(buffer), name, what, op)
        return values.like(x, values.cast(buffer, final))

    def allreduce_(self, x: Any, name: str = "allreduce", op: str = "sum") -> Any:
        """Reduce in place, with no copy. `x` is contiguous, and float32, float64, int32 or int64."""
        _check_op(op)
        if not hasattr(x, "dtype"):
            raise InputError(f'"{name}" cannot reduce a {type(x).__name__} in place. Use allreduce.')
        dtype = values.dtype_name(x)
        contiguous = x.is_contiguous() if values.is_tensor(x) else x.flags.c_contiguous and x.flags.writeable
        if not contiguous or values.reduction_dtypes(x, op, name)[0] != dtype or "complex" in dtype:
            raise InputError(
                f'"{name}" cannot be reduced in place: that needs a contiguous, writable float32 or float64 '
                f"(or, except for a mean, int32 or int64), and this is {values.describe(x)}. Use allreduce."
            )
        buffer = x.detach() if getattr(x, "requires_grad", False) else x
        self._reduce(buffer, name, f"allreduce ({op}) of {dtype}{list(x.shape)}", op)
        return x

    def broadcast(self, x: Any, root: int = 0, name: str = "broadcast") -> Any:
        """A copy of rank `root`'s value. The others pass any value of the same dtype and shape."""
        if root not in range(self.size):
            raise InputError(f'The root of "{name}" is {root!r}, but ranks run from 0 to {self.size - 1}.')
        buffer = values.copy_of(x, name)
        if calls := self._calls:
            what = f"broadcast from rank {root} of {values.describe(buffer)}"
            calls.run(name, what, calls.transport.broadcast, values.as_bytes(buffer), root)
            self._bytes_moved += buffer.nbytes
        return values.like(x, buffer)

    def allgather(self, x: Any, name: str = "allgather") -> Any:
        """Every rank's value, joined along the first axis, whose length may differ. Numbers form a vector."""
        buffer = values.copy_of(x, name)
        buffer = buffer if buffer.ndim else buffer.reshape(1)
        if not (calls := self._calls):
            return buffer
        what = f"allgather of {values.dtype_name(buffer)}[{', '.join(['any', *map(str, buffer.shape[1:])])}]"
        parts = calls.run(name, what, gather_uneven, calls.transport, self.size, buffer)
        joined, at = values.zeros_like(buffer, (sum(map(len, parts)), *buffer.shape[1:])), 0
        for part in parts:
            joined[at : at + len(part)] = part
            at += len(part)
        self._bytes_moved += joined.nbytes
        return joined

    def barrier(self, name: str = "barrier") -> None:
        """Return once every rank has called this."""
        if calls := self._calls:
            calls.run(name, "barrier", calls.transport.barrier, settle=True)

    def gather_values(self, value: Any, name: str = "gather_values") -> list[Any]:
        """Every rank's small JSON-like value, by rank. As in JSON, tuples become lists and keys text."""
        text = json.dumps(value, default=_plain)
        if not self._calls:
            return [json.loads(text)]
        gather = self._calls.transport.gather_bytes
        parts = self._calls.run(name, "gather_values", gather, text.encode(), settle=True)
        self._bytes_moved += sum(map(len, parts))
        return [json.loads(part) for part in parts]

    def agree(self, settings: Mapping[str, Any], name: str = "settings") -> None:
        """Raise InputError on every rank, with the differences, unless all pass the same mapping."""
        everyone, differences = self.gather_values(dict(settings), name), []
        for key in sorted({key for theirs in everyone for key in theirs}):
            holders: dict[str, list[int]] = {}
            for rank, theirs in enumerate(everyone):
                shown = json.dumps(theirs[key], sort_keys=True) if key in theirs else "not set"
                holders.setdefault(shown, []).append(rank)
            if len(holders) > 1:
                sides = [f"{shown[:80]} on {name_ranks(ranks)}" for shown, ranks in holders.items()]
                differences.append(f"{key} is {listing(sides, most=4)}")
        if differences:
            raise InputError(
                f"The ranks differ in their {name}: {'; '.join(differences)}. "
                "Start every rank with the same command, code and data."
            )

    def phase(self, name: str) -> AbstractContextManager[None]:
        """Book the enclosed time to `name`. Phases nest, and inner time is not also outer time."""
        return Phase(self._clock, name)

    def beat(self) -> None:
        """Tell the watchdog that this rank, though slow, is making progress."""
        self._record[PROGRESS] += 1

    @contextmanager
    def handling_stop(self) -> Iterator[None]:
        """Inside, SIGTERM and SIGINT only set `stop_requested`, so that a loop can save its work and stop.

        A signal may reach only one rank, so reduce the flag before acting on it.
        """
        self.stop_requested &= bool(self._record[HANDLING_STOP])
        with catching((signal.SIGTERM, signal.SIGINT), self._request_stop):
            self._record[HANDLING_STOP] += 1
            try:
                yield
            finally:
                self._record[HANDLING_STOP] -= 1

    def account(self) -> dict[str, Any]:
        """This rank's seconds by phase, which add up to `wall_seconds`, with its memory, bytes and energy."""
        wall, seconds = self._clock.read()
        joules, on_gpu = self._energy.joules(), gpu_joules(self.device)
        joules = None if joules is None else joules / self.local_size
        if on_gpu is not None and self._gpu_joules is not None:
            joules = (joules or 0.0) + on_gpu - self._gpu_joules
        return {
            "rank": self.rank,
            "host": self.host,
            "threads": self.threads,
            "peak_rss_bytes": peak_rss_bytes(),
            "wall_seconds": wall,
            "utilization": (seconds["compute"] + seconds["evaluate"]) / wall,
            "seconds": seconds,
            "bytes_moved": self._bytes_moved,
            "joules": joules,
            "seconds_without_core": seconds_without_core() - self._without_core,
        }

    def start_trace(self, folder: str | os.PathLike[str]) -> None:
        """Record phases and collectives for `folder`/rank-N.json. This is not a collective."""
        offset = self._calls.host_offset if self._calls else 0.0
        path, keep = Path(folder).absolute() / f"rank-{self.rank}.json", _SPANS_IN_A_JOB // 2 // self.size
        self._clock.trace = Trace(path, self.rank, self.host, offset, min(max(keep, 250), 10_000))

    def finish_trace(self) -> None:
        """Write the trace, if one was started. This is not a collective."""
        trace, self._clock.trace = self._clock.trace, None
        if trace:
            trace.write(self.account())

    def profile_operators(self) -> AbstractContextManager[None]:
        """Add torch's operators to the trace while inside. It is costly, so enclose only a few steps."""
        return self._clock.trace.operators(self.device != "cpu") if self._clock.trace else nullcontext()

    def _begin_job(self) -> None:
        """An earlier job in this process must not appear in the next one's account."""
        self._jobs += 1
        if self._jobs > 1:
            self._clock.restart(perf_counter())
            self._start_meters()

    def _start_meters(self) -> None:
        self._bytes_moved, self._energy, self._gpu_joules = 0, EnergyMeter(), gpu_joules(self.device)
        self._without_core = seconds_without_core()

    def _request_stop(self, number: int, _: object) -> None:
        if self.stop_requested and number == signal.SIGINT and self.size == 1:
            raise KeyboardInterrupt  # A lone rank has no launcher to end a step that is stuck.
        self.stop_requested = True

    def _reduce(self, buffer: Any, name: str, what: str, op: str) -> None:
        if calls := self._calls:
            calls.run(name, what, calls.transport.allreduce, buffer, "sum" if op == "mean" else op)
            self._bytes_moved += buffer.nbytes
            if op == "mean":
                buffer /= self.size


def _check_op(op: str) -> None:
    if op not in OPS:
        raise InputError(f"There is no reduction {op!r}. {suggest(str(op), OPS)}")


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    raise InputError(
        f"A {type(value).__name__} cannot be sent to other ranks. Use numbers, text, lists and dicts."
    )
