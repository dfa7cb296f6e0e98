"""Line up the ranks' torch.distributed calls: which differ, and which some ranks have not yet made."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

from instep._ranks.watchdog.torch_distributed.in_rank.call_log import ANY_SOURCE

_MOST_OPEN_CALLS = 4096


class Call(NamedTuple):
    name: str
    option: str  # The reduction and the root, where they are known.
    data: str
    device: str
    place: str

    def matches(self, other: "Call") -> bool:
        options = self.option == other.option or not self.option or not other.option
        return options and self.name == other.name and self.data == other.data


@dataclass(eq=False)
class Channel:
    """Calls that these ranks must make in one order. A message's ranks are its sender and receiver."""

    label: str
    ranks: list[int]
    counts: dict[int, int] = field(default_factory=dict)
    calls: dict[int, dict[int, Call]] = field(default_factory=dict)  # By number and rank, until all agree.

    @property
    def is_message(self) -> bool:
        return self.label.endswith(" message")

    @property
    def connects(self) -> bool:
        return self.label.endswith(("init_process_group", "new_group"))


class Pending(NamedTuple):
    """The first call of a rank that the ranks in `absent` have not made."""

    channel: Channel
    number: int
    call: Call
    absent: tuple[int, ...]


class Ledger:
    def __init__(self) -> None:
        self.last: dict[int, Call] = {}
        self.mismatch: tuple[Channel, int] | None = None
        self._channels: dict[tuple[str, tuple[int, ...]], Channel] = {}
        self._of_rank: dict[int, list[Channel]] = {}
        self._unpaired: set[tuple[str, int]] = set()  # Who takes messages from anyone, and in which group.

    def note(self, rank: int, report: Mapping[str, Any]) -> None:
        """Take each of a `Reader`'s reports, in order."""
        own = self._of_rank.setdefault(rank, [])
        for label, ranks in report["channels"]:
            own.append(self._channels.setdefault((label, tuple(ranks)), Channel(label, ranks)))
            if len(ranks) == 1:
                self._unpaired.add((f"{label} message", rank))
        for channel, count in zip(own, report["counts"], strict=True):
            channel.counts[rank] = count
        for number, text in report["calls"]:
            index, call = _parse(text)
            self.last[rank] = call
            if call.name != ANY_SOURCE:
                self._compare(own[index], number, rank, call)

    def pending(self) -> dict[int, list[Pending]]:
        """For each rank that is ahead of others, where."""
        found: dict[int, list[Pending]] = {}
        for channel in self._channels.values():
            if not channel.calls or (channel.label, channel.ranks[-1]) in self._unpaired:
                continue
            counts = {rank: channel.counts.get(rank, 0) for rank in channel.ranks}
            least, ahead = min(counts.values()), set[int]()
            for number in sorted(filter(least.__lt__, channel.calls)) if max(counts.values()) > least else ():
                absent = tuple(rank for rank, count in counts.items() if count < number)
                for rank in channel.calls[number].keys() - ahead:
                    found.setdefault(rank, []).append(
                        Pending(channel, number, channel.calls[number][rank], absent)
                    )
                    ahead.add(rank)
        return found

    def _compare(self, channel: Channel, number: int, rank: int, call: Call) -> None:
        calls = channel.calls.setdefault(number, {})
        first = next(iter(calls.values()), call)
        calls[rank] = call
        if not first.matches(call) and not channel.is_message:
            if not self.mismatch or (self.mismatch[0] is channel and number < self.mismatch[1]):
                self.mismatch = channel, number
        elif not self.mismatch:
            if len(calls) == len(channel.ranks):
                del channel.calls[number]
            elif len(channel.calls) > _MOST_OPEN_CALLS:  # Some ranks only counted their side.
                del channel.calls[next(iter(channel.calls))]


@lru_cache(maxsize=4096)
def _parse(text: str) -> tuple[int, Call]:
    index, *words = text.split("\t", 5)
    return int(index), Call(*words)
