"""The phrases that failure messages are made of."""

import signal
from collections.abc import Iterable, Sequence

from instep._ranks.watchdog.status import Status


def name_ranks(ranks: Iterable[int]) -> str:
    """`rank 1`, `ranks 0, 2 and 3`, `ranks 0-6 and 8-63`."""
    numbers, runs = sorted(ranks), list[list[int]]()
    for number in numbers:
        if runs and runs[-1][-1] == number - 1:
            runs[-1].append(number)
        else:
            runs.append([number])
    words = [word for run in runs for word in ([f"{run[0]}-{run[-1]}"] if len(run) > 3 else map(str, run))]
    if len(words) > 10:
        words[9:] = [f"others ({len(numbers)} in all)"]
    joined = f"{', '.join(words[:-1])} and {words[-1]}" if len(words) > 1 else "".join(words)
    return f"rank {joined}" if len(numbers) == 1 else f"ranks {joined}"


def identify(statuses: Sequence[Status]) -> str:
    if len(statuses) == 1:
        return f"rank {statuses[0].rank} ({statuses[0].host}, pid {statuses[0].pid})"
    return name_ranks(status.rank for status in statuses)


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"
