"""Match a process set's operations by name, in whatever order its ranks issue them, and run them.

A rank that has operations outstanding takes part in rounds. A round is one small sum of their fingerprints,
which shows whether all ranks have the same ones, and in the same order. Only if the sets differ are the
names exchanged. Either way, every rank then knows which all have issued, and runs them in one order.

A thread that waits does this work itself. A worker does it while nobody waits, as during a backward pass.
While small reductions keep coming it is not woken for them, but looks every few milliseconds.
"""

import json
import logging
import re
import threading
from collections import Counter
from contextlib import suppress
from itertools import count, takewhile
from operator import attrgetter
from time import perf_counter
from typing import Any

import torch

from instep._base.errors import InputError, InstepError, RankError
from instep._ranks.world.groups import Group
from instep.compat.horovod._errors import RefusedError, after_join, mismatch
from instep.compat.horovod._operations import Join, Operation, run_all, stand_in

logger = logging.getLogger(__name__)
_COMPARED = 15  # Operations that a round compares one by one, besides the list and the set as wholes.
_GLANCE = 0.2
_LINGER = 0.005
_POLLING = 1.0  # For this long after a poll, the rank counts as waiting.


class Channel:
    def __init__(self, group: Group) -> None:
        self.group = group
        self._pending: list[Operation] = []
        self._waiting: list[Operation] = []
        self._held: dict[str, Operation] = {}
        self._unseen: set[Operation] = set()  # Refused, and not yet waited for.
        self._polled: tuple[Operation, float] | None = None
        self._lock = threading.Lock()
        self._turn, self._work = threading.Condition(self._lock), threading.Condition(self._lock)
        self._driving = self._closed = self._threaded = False
        self._roused = False  # The worker will look at what is pending without being woken.
        self._last_small = 0.0
        self._main = threading.main_thread().ident
        self._worker: threading.Thread | None = None
        self._error: BaseException | None = None
        self._unnamed, self._serials, self._news = count(), count(), perf_counter()
        self._sums = torch.zeros(2 + _COMPARED, dtype=torch.int64).numpy()
        group.outstanding = self._outstanding

    def start(self, operation: Operation, hold_name: bool = True) -> Operation:
        """Issue `operation`, and let it run in the background.

        Its name is held until this rank waits or polls and finds it done. Were it freed by the worker, a
        script that uses a name twice would fail only now and then.
        """
        with self._lock:
            name = operation.name
            self._issue(operation)
            if name and hold_name:
                self._held[name] = operation
            if operation.fuses_with:
                self._last_small = self._news
            if not (self._roused and operation.fuses_with):
                self._rouse()
        return operation

    def run(self, operation: Operation) -> Any:
        """Issue `operation`, and wait for its result."""
        with self._lock:
            self._issue(operation)
        return self.wait(operation)

    def wait(self, operation: Operation) -> Any:
        if not operation.done:
            self._block(operation)
        if self._held:
            self._free_names()
        if operation.refusal:
            self._unseen.discard(operation)
            self.group.explain(operation.refusal.error, **operation.refusal.details)
            raise operation.refusal.error
        return operation.result

    def _block(self, operation: Operation) -> None:
        began = perf_counter()
        with self._lock:
            self._waiting.append(operation)
        try:
            self._drive_until(operation)
            if not operation.done:
                self._fail(operation)
        finally:
            with self._lock:
                self._waiting.remove(operation)
                self._rouse()
        self.group.book(operation.name, began, operation.agreed)

    def _free_names(self) -> None:
        with self._lock:
            self._held = {name: operation for name, operation in self._held.items() if not operation.done}

    def poll(self, operation: Operation) -> bool:
        self._polled = None if operation.done else (operation, perf_counter())
        if self._error and not operation.done:
            self._fail(operation)
        if done := operation.done:
            self._free_names()
        else:
            with self._lock:
                self._rouse()
        return done

    def close(self, finish: bool) -> None:
        """With `finish`, first complete what was issued and never waited for: other ranks may need it."""
        with self._lock:
            self._waiting += self._pending * finish
        for operation in list(self._waiting):
            with suppress(InstepError):
                self._drive_until(operation)
        with self._lock:
            self._closed, self._waiting = True, []
            self._work.notify()
            if self._driving and self._pending:
                self.group.transport.abort()
            self._turn.wait_for(lambda: not self._driving)
        if self._worker:
            self._worker.join()
        self.group.close()
        for refusal in filter(None, (operation.refusal for operation in self._unseen)):
            logger.warning("An operation that was never waited for has not run. %s", refusal.error)

    def _issue(self, operation: Operation) -> None:
        if self._closed:
            raise InputError("Horovod has been shut down. Call hvd.init() again.")
        if operation.name in self._held:
            raise RefusedError(
                f'An operation named "{operation.name}" is still outstanding. '
                "Give each its own name, or call synchronize() on the first."
            )
        # One count for all kinds, so that ranks which part ways are told so at once.
        operation.issue(self, next(self._serials), operation.name or f"unnamed {next(self._unnamed)}")
        if threading.get_ident() != self._main and _runs_beside_main_thread():
            self._threaded = True
        if self.group.size == 1:
            run_all([operation], self.group)
            return
        self._pending.append(operation)
        self._news = perf_counter()
        if self._driving:
            self._turn.notify_all()  # The driver may be pausing between rounds.

    def _rouse(self) -> None:
        if self._pending and not self._waiting:
            if not self._worker:
                self._worker = threading.Thread(target=self._serve, name="instep-horovod", daemon=True)
                self._worker.start()
            self._roused = True
            self._work.notify()

    def _serve(self) -> None:
        while True:
            with self._lock:
                while not (self._closed or self._error) and (self._waiting or not self._pending):
                    self._roused = perf_counter() - self._last_small < _LINGER
                    self._work.wait(_LINGER if self._roused else None)
                if self._closed or self._error:
                    return
                self._driving = True
            self._drive()

    def _drive_until(self, operation: Operation) -> None:
        while True:
            with self._lock:
                while self._driving and not operation.done:
                    self._turn.wait(_GLANCE)
                    self.group.check()
                if operation.done or self._error or self._closed:
                    return
                self._driving = True
            self._drive()

    def _drive(self) -> None:
        """One round, by the thread that has set `_driving`."""
        try:
            ready = self._agree(self._pending.copy())
            run_all(ready, self.group)
            with self._lock:
                self._pending = [operation for operation in self._pending if not operation.done]
                if ready:
                    self._news = perf_counter()
                    if isinstance(ready[-1], Join):  # Ranks that joined early have counted fewer.
                        self._unnamed = count()
                else:
                    self._turn.wait(min((perf_counter() - self._news) / 20, _GLANCE))
        except BaseException as error:  # Even an interrupt leaves a round half done.
            self._error = error
            if not isinstance(error, Exception):
                raise
        finally:
            with self._lock:
                self._driving = False
                self._turn.notify_all()

    def _agree(self, own: list[Operation]) -> list[Operation]:
        marks = [operation.fingerprint for operation in own]
        marks = [*(hash(tuple(all_)) % 2**47 for all_ in (marks, sorted(marks))), *marks[:_COMPARED]]
        self._sums[:] = marks + [0] * (len(self._sums) - len(marks))
        self.group.transport.allreduce(self._sums, "sum")
        # Fingerprints are random, so one equals the mean of all only if all are equal.
        same_list, same_set, *each = (
            sum_ == mark * self.group.size for sum_, mark in zip(self._sums.tolist(), marks, strict=False)
        )
        if same_list:
            return own
        if same_set and len({operation.name for operation in own}) == len(own):
            # Those that are alike come together, and so are fused.
            return sorted(own, key=attrgetter("runs_last", "what", "name"))
        return own[: len(list(takewhile(bool, each)))] or self._match_names(own)

    def _match_names(self, own: list[Operation]) -> list[Operation]:
        """A name that is outstanding twice is matched first with first. A rank that has joined needs none."""
        text = json.dumps([(operation.name, operation.what, operation.outline) for operation in own])
        issuers: dict[tuple[str, int], dict[int, tuple[int, str, Any]]] = {}
        for rank, theirs in enumerate(self.group.transport.gather_bytes(text.encode())):
            seen: Counter[str] = Counter()
            for place, (name, what, outline) in enumerate(json.loads(theirs)):
                issuers.setdefault((name, seen[name]), {})[rank] = place, what, outline
                seen[name] += 1
        joined = issuers.pop((Join.NAME, 0), {})
        ready, here, ranks = [], self.group.rank, self.group.ranks
        for (name, _), calls in issuers.items():
            if len(calls.keys() | joined.keys()) < len(ranks):
                continue
            _, what, outline = next(iter(calls.values()))
            if any(theirs != what for _, theirs, _ in calls.values()):
                refusal = mismatch(name, {ranks[rank]: theirs for rank, (_, theirs, _) in calls.items()})
            elif len(calls) < len(ranks) and not outline:
                refusal = after_join(name, what, [ranks[rank] for rank in joined.keys() - calls.keys()])
            else:
                ready.append(own[calls[here][0]] if here in calls else stand_in(outline))
                continue
            if here in calls:
                self._unseen.add(refused := own[calls[here][0]])
                refused.refusal, refused.done = refusal, True
        if here in joined and isinstance(join := own[joined[here][0]], Join):
            join.rounds += 1
            ready += [join] * (len(joined) == len(ranks))
        return ready

    def _fail(self, operation: Operation) -> None:
        if isinstance(self._error, InstepError):
            raise self._error
        if self._error and not re.search("gloo|[Cc]onnection|NCCL", str(self._error)):
            self.group.fail(RankError(f'"{operation.name}", {operation.what}, failed: {self._error!r}'))
        lost = RankError(
            f'"{operation.name}" cannot finish: {self._error or "Horovod has been shut down"}. '
            "Look for a rank that ended, or called hvd.shutdown(), before the others."
        )
        self.group.fail(lost, consequence=True)

    def _outstanding(self) -> dict[str, Any] | None:
        """For the watchdog: see `Group.outstanding`."""
        polled, waiting = self._polled, self._waiting.copy()
        if not (pending := [operation for operation in self._pending.copy() if not operation.done]):
            return None
        blocked = [operation for operation in waiting if not operation.done]
        asked = [polled[0]] if polled and perf_counter() - polled[1] < _POLLING and not polled[0].done else []
        report: dict[str, Any] = {
            "issued": [operation.name for operation in pending],
            "issues_all": any(isinstance(operation, Join) for operation in pending),
        }
        for operation in (blocked + asked)[:1]:
            report["wait"] = {
                "name": operation.name,
                "what": operation.what,
                "serial": operation.serial,
                "running": bool(operation.agreed),
                "blocking": bool(blocked) and not self._threaded,
            }
        return report


def _runs_beside_main_thread() -> bool:
    """On a GPU, gradient hooks run on a thread of torch's own, while the caller of `backward` waits."""
    thread = threading.current_thread()
    for_backward = thread.name.startswith("Dummy-") and torch._C._current_graph_task_id() >= 0
    return thread is not threading.main_thread() and not for_backward
