"""One barrier task: read its rows, become a rank, do the work, and answer with a result or a failure."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Protocol

import cloudpickle
import pyarrow as pa
from pyspark import BarrierTaskContext

from instep._base.errors import InputError
from instep._ranks.world import World, join
from instep.spark._executor.log_sender import LogSender
from instep.spark._failures import failure_of, marked

SCHEMA = "rank int, piece binary"
_PIECE_BYTES = 1 << 24
# Less than the watchdog gives a stuck rank before ending it, which Spark would report in place of the cause.
_SECONDS_FOR_OTHERS = 1.0


class Work(Protocol):
    def read(self, batches: Iterator[pa.RecordBatch], undo: ExitStack) -> Any:
        """Take in the task's rows. Spark watches over this: a shuffle may be slow, with no sign of life."""

    def do(self, world: World, rows: Any) -> Any: ...


@dataclass(frozen=True)
class Task:
    work: Work
    size: int
    token: str
    logs: str | None
    use_gpu: bool
    stall_timeout: float | None
    env: Mapping[str, str]

    def __call__(self, batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        context = BarrierTaskContext.get()
        sender = LogSender(context, self.token, self.size)
        value = failure = None
        try:
            value = self._be_a_rank(context, batches, sender)
        except Exception as error:
            failure = failure_of(error, context.partitionId())
        # Answering keeps the Python worker and its imports. But only raising ends a stage with a stuck rank.
        if not sender.finish(failure, _SECONDS_FOR_OTHERS if failure else None) and failure:
            raise RuntimeError(marked(failure))
        answer = cloudpickle.dumps((sender.report(), value))
        for start in range(0, len(answer), _PIECE_BYTES):
            rank = pa.array([context.partitionId()], pa.int32())
            yield pa.record_batch({"rank": rank, "piece": [answer[start : start + _PIECE_BYTES]]})

    def _be_a_rank(self, context: Any, batches: Iterator[pa.RecordBatch], sender: LogSender) -> bytes:
        with ExitStack() as undo:
            _set_variables(self.env, undo)
            rows, unreadable = None, None
            try:
                rows = self.work.read(batches, undo)
            except (InputError, OSError) as error:
                unreadable = error  # Raised once the ranks have met, so that all of them stop.
            for _ in batches:  # Spark discards a worker that leaves rows unread.
                pass
            if self.size > 1:
                import torch.distributed  # noqa: F401  Here, as the watchdog sees no progress in an import.
            membership = join(
                rank=context.partitionId(),
                size=self.size,
                exchange=context.allGather,
                logs=self.logs,
                device=device_of(context, self.use_gpu),
                stall_timeout=self.stall_timeout,
            )
            with membership as world, sender.collecting():
                if unreadable:
                    raise unreadable
                value = cloudpickle.dumps(self.work.do(world, rows))
            return value


def device_of(context: Any, use_gpu: bool) -> str:
    """The GPU that Spark gave this task, if it gave one."""
    if not use_gpu:
        return "cpu"
    gpu = context.resources().get("gpu")
    if not gpu:
        return "auto"
    visible, address = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(","), gpu.addresses[0]
    return f"cuda:{visible.index(address) if address in visible else address}"


def _set_variables(variables: Mapping[str, str], undo: ExitStack) -> None:
    for name, value in variables.items():
        if name in os.environ:
            undo.callback(os.environ.__setitem__, name, os.environ[name])
        else:
            undo.callback(os.environ.pop, name, None)
        os.environ[name] = value
