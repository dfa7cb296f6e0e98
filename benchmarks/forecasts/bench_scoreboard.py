"""The scoreboard.

A cell gives MASE / SQL, and how often the 80% band held.

Each contender is fitted once, to the rows before the first origin, with one set of defaults for all tasks. At
each origin it gets the history so far, and the true known inputs of the rows to forecast. MASE is the
median's absolute error, and SQL the pinball loss at 0.1, 0.5 and 0.9, each over the series' mean change from
season to season. Both are given as ratios to those of repeating the last season, so 1 is no skill. "All" is
the geometric mean. `benchmarks/forecasts/scoreboard/tasks.py` has the horizons, origins and inputs.

Seconds are on the clock, for fitting and forecasting, with every core. Amazon's Chronos-2 sees the last 2,048
rows and the inputs; loading it is not timed, and it may have met some of these series in pretraining.
statsforecast fits AutoETS or MSTL at each origin. neuralforecast's NHITS runs on three tasks, at its
defaults, with padding and a quantile loss. Those two get no inputs. These tasks were in view while instep's
defaults were chosen, beside 22 others.
"""

import json
import subprocess
import sys
from collections.abc import Iterator, Sequence
from statistics import geometric_mean, mean

from benchmarks.forecasts.scoreboard.tasks import TASKS
from benchmarks.harness import ROOT, Figure, real_data, rival_python

FOR_NHITS = ("M3, monthly", "M4, hourly", "Madrid's bikes")
COLUMNS = "`auto` | `best` | Chronos-2 | statsforecast | NHITS"
RIVALS = ["pyarrow", "statsforecast==2.1.1", "chronos-forecasting==3.0.0", "neuralforecast==3.3.0"]


def board(python: object, contender: str, tasks: Sequence[str] = tuple(TASKS)) -> dict[str, dict[str, float]]:
    command = [str(python), "-m", "benchmarks.forecasts.scoreboard", str(real_data()), contender, *tasks]
    printed = subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout
    return dict(
        zip(tasks, [json.loads(line) for line in printed.splitlines() if line[:1] == "{"], strict=True)
    )


def overall(rows: dict[str, dict[str, float]], tasks: Sequence[str] = tuple(TASKS)) -> dict[str, float]:
    ways = {"mase": geometric_mean, "sql": geometric_mean, "held": mean, "seconds": sum}
    return {key: way([rows[task][key] for task in tasks]) for key, way in ways.items()}


def run() -> Iterator[Figure]:
    rival = rival_python("scoreboard", ["torch==2.13.0"], RIVALS)
    boards = [board(sys.executable, "auto"), board(sys.executable, "best")]
    boards += [board(rival, "chronos"), board(rival, "statsforecast"), board(rival, "nhits", FOR_NHITS)]

    def cells(form: str, tasks: Sequence[str] = tuple(TASKS)) -> str:
        return " | ".join(
            form.format(**overall(own, tasks)) if own.keys() >= set(tasks) else "" for own in boards
        )

    for task in TASKS:
        own = boards[0][task]
        met = own["sql"] <= 1.02 and 0.7 <= own["held"] <= 0.9
        measured = cells("{mase:.3f} / {sql:.3f}, {held:.0%}", [task])
        yield Figure(task, measured, "SQL at most 1.02, and 70% to 90% in the band", met)
    auto, best, chronos = map(overall, boards[:3])
    met = auto["mase"] <= 0.66 and auto["sql"] <= 0.62 and best["sql"] <= 0.585
    yield Figure("All", cells("**{mase:.3f} / {sql:.3f}**, {held:.0%}"), "0.66 / 0.62; `best` 0.585", met)
    met = auto["seconds"] <= chronos["seconds"] / 3
    yield Figure("Seconds", cells("{seconds:.0f}"), "a third of Chronos-2's", met)
    own, theirs = overall(boards[0], FOR_NHITS), overall(boards[-1], FOR_NHITS)
    met = own["sql"] < theirs["sql"] and own["seconds"] <= theirs["seconds"] / 10
    measured = cells("SQL {sql:.3f} in {seconds:.0f} s", FOR_NHITS)
    yield Figure("NHITS's three tasks", measured, "a better SQL than NHITS in a tenth of its time", met)
