"""What is known about one rank at one moment."""

from dataclasses import dataclass
from typing import Any


@dataclass
class Status:
    rank: int
    host: str = ""
    pid: int = 0
    joined: bool = False  # It has called init, so the counters below mean something.
    heartbeat: int = 0
    progress: int = 0
    mebibytes: int = 0  # Read, written, and newly held in memory: a long load counts as progress.
    entered: int = 0  # The numbers of the last collectives that it entered and left.
    left: int = 0
    call: str = ""
    step: int | None = None
    stall_timeout: float = 0.0
    handling_stop: bool = False
    stopped: bool = False
    finished: bool = False  # It left the job of its own accord, though the process may live on.
    ended: float | None = None  # When the process was seen to be gone.
    exit_code: int | None = None  # Negative for a signal. Only a parent is sure to learn it.
    out_of_memory: bool = False
    error: dict[str, Any] | None = None
    named: dict[str, Any] | None = None  # What each of its groups had outstanding at the last heartbeat.
    torch: dict[str, Any] | None = None  # What is new in its torch.distributed calls.

    @property
    def gone(self) -> bool:
        return self.finished or self.ended is not None

    @property
    def waiting(self) -> bool:
        return self.entered > self.left and not self.gone

    @property
    def collective(self) -> str:
        waits = [report["wait"]["name"] for report in (self.named or {}).values() if "wait" in report]
        return waits[0] if waits and not self.waiting else self.call.partition("\t")[2]

    @property
    def interrupted(self) -> bool:
        return self.error is not None and self.error["type"] == "KeyboardInterrupt"
