"""The most accelerators that pass."""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from instep._base.errors import InputError
from instep._ranks.world import placement
from instep._storage.results.summary import Summary
from instep._storage.run import RunOptions, results_folder, run, store_summary
from instep._storage.workloads.parameters import Workload

log = logging.getLogger(__name__)

_LEAST_STEPS = 10  # in fewer, the reads made before the first step would carry the epoch
_MOST_PER_HOST = 64


def largest_passing(passes: Callable[[int], bool], most: int) -> int:
    """Double until a failure, then bisect. 0 if even one fails."""
    good, bad = 0, most + 1
    while bad - good > 1:
        count = min(max(1, 2 * good), most) if bad > most else (good + bad) // 2
        good, bad = (count, bad) if passes(count) else (good, count)
    return good


def find_max(workload: Workload, most: int | None, options: RunOptions) -> Summary:
    """Each trial is a whole run in a folder of its own. The best one's summary is the result."""
    if not (workload.train and workload.computation_time):
        raise InputError("--find-max needs a training workload with a step time, since it judges by AU.")
    if placement().launcher:
        raise InputError("--find-max starts its own ranks. Run it without a launcher, and give --hosts.")
    with results_folder(options):
        summary = _search(workload, most, options)
        store_summary(summary, options.folder)
    return summary


def _search(workload: Workload, most: int | None, options: RunOptions) -> Summary:
    asked = most or options.cluster.most_ranks(_MOST_PER_HOST)
    ceiling = min(asked, max(1, workload.samples // (workload.batch_size * _LEAST_STEPS)))
    trials: dict[int, Any] = {}

    def passes(count: int) -> bool:
        folder = options.folder / "search" / str(count)
        metric = trials.setdefault(count, run(workload, count, replace(options, folder=folder)))["metric"]
        verdict = metric["train_au_meet_expectation"]
        log.info("%d accelerators: AU %.1f%%, %s.", count, metric["train_au_mean_percentage"], verdict)
        return verdict == "success"

    best = largest_passing(passes, ceiling)
    if best < ceiling:
        found = f"The most accelerators that pass is {best}." if best else "Even one accelerator fails."
        conclusion = f"{found} With {best + 1}: {trials[best + 1]['diagnosis']['sentences'][0]}"
    else:
        remedy = "Raise --num-accelerators" if ceiling == asked else "Generate more files"
        conclusion = f"AU passes with {best}, and the search went no further. {remedy} to go on."
    return trials[max(1, best)] | {
        "search": {
            "max_accelerators": best,
            "conclusion": conclusion,
            "trials": [
                {
                    "num_accelerators": count,
                    "au_percentage": trial["metric"]["train_au_mean_percentage"],
                    "limit": trial["diagnosis"]["limit"],
                }
                for count, trial in trials.items()
            ],
        }
    }
