"""Learn in which order, and how, processes end that are not our children."""

import fcntl
import os
import select
import struct
import time
from contextlib import suppress
from pathlib import Path

import psutil

# From linux/pidfd.h, 6.15 and later: _IOWR(0xFF, 11, 64 bytes), and the flag that asks for the exit status.
_PIDFD_GET_INFO, _PIDFD_INFO_EXIT = 0xC040FF0B, 1 << 3


class Exits:
    """mpiexec kills every rank within milliseconds of the first death. epoll keeps the order of events."""

    def __init__(self, pids: dict[int, int]) -> None:
        self._polled, self._watched = dict(pids), dict[int, tuple[int, int]]()
        self._epoll = select.epoll() if hasattr(select, "epoll") else None
        for rank, pid in pids.items():
            with suppress(OSError, AttributeError):  # Gone already, or no pidfd on this system.
                descriptor = os.pidfd_open(pid)
                assert self._epoll
                self._epoll.register(descriptor, select.EPOLLIN)
                self._watched[descriptor] = rank, self._polled.pop(rank)

    def sources(self) -> list[object]:
        return [self._epoll] if self._epoll else []

    def take(self) -> list[tuple[int, int | None]]:
        """The ranks that have ended since the last call, earliest first, with exit codes where known."""
        ended = []
        for descriptor, _ in self._epoll.poll(0) if self._epoll else []:
            rank, pid = self._watched.pop(descriptor)
            ended.append((rank, _exit_code(pid, descriptor)))
            os.close(descriptor)
        for rank, pid in list(self._polled.items()):
            with suppress(psutil.NoSuchProcess):
                if psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                    continue
            ended.append((rank, _exit_code(self._polled.pop(rank), None)))
        return ended


def _exit_code(pid: int, descriptor: int | None) -> int | None:
    with suppress(OSError, IndexError, ValueError):  # Until its parent reaps it.
        if status := int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[49]):
            return os.waitstatus_to_exitcode(status)
    with suppress(OSError, ValueError):  # Afterwards.
        for _ in range(5 if descriptor is not None else 0):
            info = fcntl.ioctl(descriptor or 0, _PIDFD_GET_INFO, struct.pack("Q56x", _PIDFD_INFO_EXIT))
            mask, status = struct.unpack("Q52xi", info)
            if mask & _PIDFD_INFO_EXIT:
                return os.waitstatus_to_exitcode(status)
            time.sleep(0.005)
    return None
