"""Whether the storage, the client's CPU or one slow rank is the limit."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean, median
from typing import Any

from instep._storage.emulation.measurements import RankRecord
from instep._storage.workloads.parameters import Workload

# A slow rank waits for data this many times as long as the usual one, and for this share of the run more.
_SLOW_RANK_FACTOR, _SLOW_RANK_SHARE = 3.0, 0.05
_BUSY_HOST = 0.85  # of its cores
_BUSY_INTERPRETER = 0.7  # of one core: a rank's threads take turns at Python code


def diagnose(workload: Workload, records: Sequence[RankRecord], metric: Mapping[str, Any]) -> dict[str, Any]:
    """`limit` is "none", "slow rank", "client cpu" or "storage"."""
    au = metric["train_au_mean_percentage"]
    straggler = None
    if metric["train_au_meet_expectation"] == "success":
        limit = "none"
        sentence = f"The storage keeps up: AU is {au:.1f}%, and {100 * workload.au:.0f}% passes."
    elif (slow := _slow_rank(records)) is not None:
        limit, straggler = "slow rank", {"rank": slow, "phase": "read"}
        waits = [_sum(record, "starved_seconds") for record in records]
        sentence = (
            f"One slow rank is the limit: rank {slow} on {records[slow]['host']['name']} waited "
            f"{waits.pop(slow):.2f} s for data, and the others about {median(waits):.2f} s. "
            "Check that host's path to the storage."
        )
    elif reason := _busy_client(workload, records):
        limit = "client cpu"
        sentence = (
            f"The client's CPU is the limit, not the storage: {reason}. "
            "Spread the accelerators over more cores or hosts."
        )
    else:
        limit = "storage"
        starved = _mean_share(records, "starved_seconds")
        busy = _mean_share(records, "reader_busy_seconds") / workload.threads
        sentence = (
            f"The storage is the limit: the accelerators waited for data {starved:.0%} "
            f"of the time, while the reader threads were in reads {busy:.0%} of it. "
            "Raise reader.read_threads to learn whether latency or bandwidth holds it back."
        )
        if workload.preprocess_time:
            sentence += " That time includes reader.preprocess_time."
    return {"limit": limit, "straggler": straggler, "sentences": [sentence]}


def _sum(record: RankRecord, key: str) -> float:
    epochs: Sequence[Mapping[str, Any]] = record["epochs"]
    return sum(epoch[key] for epoch in epochs)


def _mean_share(records: Sequence[RankRecord], key: str) -> float:
    return fmean(_sum(record, key) / _sum(record, "seconds") for record in records)


def _slow_rank(records: Sequence[RankRecord]) -> int | None:
    """Under a shared bottleneck, whichever rank falls behind once does all the waiting from then on.

    So a rank counts as slow only if its reads are slow too.
    """
    if len(records) < 2:
        return None
    waits = [_sum(record, "starved_seconds") for record in records]
    costs = [_sum(record, "reader_busy_seconds") / max(1, _sum(record, "samples")) for record in records]
    rank = waits.index(max(waits))
    wait, cost = waits.pop(rank), costs.pop(rank)
    margin = _SLOW_RANK_SHARE * _sum(records[rank], "seconds")
    return rank if wait > _SLOW_RANK_FACTOR * median(waits) + margin and cost > 2 * median(costs) else None


def _busy_client(workload: Workload, records: Sequence[RankRecord]) -> str | None:
    load: dict[str, float] = defaultdict(float)
    for record in records:
        host = record["host"]
        load[host["name"]] += _mean_share([record], "cpu_seconds") / host["cores"]
    busiest = max(load, key=load.__getitem__)
    if load[busiest] > _BUSY_HOST:
        return f"the benchmark used {min(1, load[busiest]):.0%} of the cores of {busiest}"
    reading = sum(_sum(record, "reader_busy_seconds") for record in records)
    on_cpu = sum(_sum(record, "reader_cpu_seconds") for record in records)
    if on_cpu > reading / 2:
        return f"the readers spent {min(1, on_cpu / reading):.0%} of their time on a core or waiting for one"
    if (user := _mean_share(records, "user_seconds")) > _BUSY_INTERPRETER:
        return f"each rank spent {user:.2f} of a core in its own code"
    # A step waits for its latest rank, so the ranks' waits, summed, bound what data can have cost.
    starved = sum(_sum(record, "starved_seconds") for record in records)
    lost = fmean(
        sum(
            epoch["seconds"] - epoch["first_step_seconds"] - (epoch["steps"] - 1) * workload.computation_time
            for epoch in record["epochs"]
        )
        for record in records
    )
    if starved < lost / 2:
        return "data was mostly ready in time, but ranks woke late or were slow to meet at the barrier"
    return None
