"""Read a list of hosts, and deal the ranks out to them."""

import re
import shlex
import socket
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from instep._base.errors import InputError
from instep._ranks.launch.call_back import through_relay

SSH = "ssh -o BatchMode=yes -o ConnectTimeout=15 -o ServerAliveInterval=15"
_WITHOUT_STREAMS = ("pbs_tmrsh", "pbsdsh")  # They take words, and send the output to the job's own file.


class Host(NamedTuple):
    name: str
    ranks: list[int]

    @property
    def is_local(self) -> bool:
        return self.name in ("localhost", "127.0.0.1", socket.gethostname())


def read_hostfile(path: Path) -> list[str]:
    """Lines of `name`, `name:2` or `name slots=2`. PBS repeats a name once for each slot."""
    try:
        lines = [line.partition("#")[0].strip() for line in path.read_text(encoding="utf-8-sig").splitlines()]
    except (OSError, UnicodeError) as error:
        raise InputError(
            f"The host file {path} cannot be read: {getattr(error, 'strerror', error)}."
        ) from error
    if not any(lines):
        raise InputError(f"The host file {path} names no host. Write one on each line.")
    return [
        re.sub(r"\s+slots\s*=\s*(\d+)(\s+max[-_]slots\s*=\s*\d+)?$", r":\1", line) for line in lines if line
    ]


def deal(size: int | None, hosts: str | Sequence[str] | None) -> list[Host]:
    """Consecutive ranks on each host: up to its slots where any are given, and otherwise evenly."""
    if size is not None and (not isinstance(size, int) or size < 1):
        raise InputError(f"The number of ranks is {size!r}. Give a whole number from 1.")
    if not hosts:
        return [Host("localhost", list(range(size or 1)))]
    entries = [entry.strip() for entry in (hosts.split(",") if isinstance(hosts, str) else hosts)]
    slots: Counter[str] = Counter()
    for entry in filter(None, entries):
        if not (match := re.fullmatch(r"(\w[\w.@-]*)(?::([1-9]\d*))?", entry)):
            raise InputError(f"{entry!r} is not a host. Write NAME or NAME:SLOTS, as in node1:4,node2:4.")
        slots[match[1]] += int(match[2] or 1)
    if not slots:
        raise InputError(f"{hosts!r} names no host. Write NAME or NAME:SLOTS, as in node1:4,node2:4.")
    size = size or slots.total()
    if slots.total() == len(slots) and not any(":" in entry for entry in entries):
        slots = Counter({name: (size + len(slots) - 1 - i) // len(slots) for i, name in enumerate(slots)})
    if size > slots.total():
        raise InputError(
            f"{size} ranks do not fit in the hosts' {slots.total()} slots. Add slots, or start fewer."
        )
    dealt, first = [], 0
    for name, count in slots.items():
        if ranks := list(range(first, min(first + count, size))):
            dealt.append(Host(name, ranks))
        first += count
    return dealt


def remote_command(shell: str, host: str, command: list[str]) -> list[str]:
    """Like ssh, `shell` gets the host and one line for a shell. With `{host}` in it, it gets words."""
    try:
        words = shlex.split(shell)
    except ValueError as error:
        raise InputError(f"The remote shell {shell!r} cannot be read: {error}.") from error
    starter = [word.replace("{host}", host) for word in words] if "{host}" in shell else [*words, host]
    if Path(starter[0]).name in _WITHOUT_STREAMS:
        return through_relay(host, starter)
    return [*starter, *command] if "{host}" in shell else [*starter, shlex.join(command)]
