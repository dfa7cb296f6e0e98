"""instep sweep DATA --ranks 1,2 --model lstm,cnn ... --out DIR"""

import argparse
import json
import shlex
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from instep._base.errors import InputError
from instep._base.spelling import flag
from instep._cli.train_flags import add_train_flags, given_settings
from instep._forecast.config.request import Request
from instep._ranks.world import placement, thread_budget
from instep._report.units import number
from instep._runs import is_own
from instep._sweep.document import collect, tally
from instep._sweep.grid import AXES, WEAK_BATCH, cells_of
from instep._sweep.outcomes import Outcome, ranked
from instep._sweep.plan import SweepPlan, check_data, holding, make_plan, read_plan
from instep._sweep.projection import Network
from instep._sweep.runner import check_stored_models, run_cell, run_cells
from instep._sweep.slurm import write_scripts
from instep._sweep.tuning import OPTION, TUNED, sorted_out

_EXAMPLES = (
    "lstm,cnn",
    "torch,tensorflow",
    "fp32,bf16",
    "fast,reference",
    "256,1024",
    "1,2,4",
    "24,96,7d",
    "0.001,0.01",
)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s DATA... --out DIR [--model A,B] [--ranks 1,2] [any flag of instep train]"
    parser.add_argument("data", nargs="*", metavar="DATA", help="without it, the sweep in --out goes on")
    parser.conflict_handler = "resolve"  # the flags below take the place of train's
    grid = parser.add_argument_group("the grid", "Every combination is run.")
    where = parser.add_argument_group("the sweep")
    add_train_flags(parser)
    for name, example in zip((*AXES, *TUNED), _EXAMPLES, strict=True):
        grid.add_argument(
            flag(name),
            dest=f"each_{name}",
            type=_values,
            action="extend",
            metavar="A,B",
            help=f"such as {example}",
        )
    grid.add_argument(
        *("--model-option", "--model-options"),
        dest="each_option",
        type=_option,
        action="append",
        metavar="KEY=A,B",
        help="such as delays=2,4. For several values that are text, repeat the flag",
    )
    grid.add_argument(
        "--scaling",
        dest="scalings",
        type=_words,
        metavar="A,B",
        help=f"strong (default) divides --batch-size among the ranks; weak gives it to each ({WEAK_BATCH})",
    )
    grid.add_argument(
        "--repeats", type=int, metavar="N", help="runs of each, with the next seeds (default: 1)"
    )
    where.add_argument(
        "--out", dest="folder", type=Path, required=True, metavar="DIR", help="the sweep's folder"
    )
    where.add_argument("--resume", dest="always", action="store_true", help=argparse.SUPPRESS)
    where.add_argument("--network", metavar="RATE,LATENCY", help="for the projection (default: 100Gbit,10us)")
    mode = where.add_mutually_exclusive_group()
    mode.add_argument("--slurm", action="store_true", help="write a job array, and run nothing")
    mode.add_argument("--collect", action="store_true", help="write the table and report, and run nothing")
    mode.add_argument("--cell", type=int, metavar="N", help="run this cell alone, as the job array does")


def main(args: argparse.Namespace) -> int:
    if args.cell is not None:
        run_cell(read_plan(args.folder), args.cell, trust_code=bool(args.trust_code))
        return 0
    if placement().size > 1:
        raise InputError("a sweep starts its own ranks. Run it without a launcher, or use --slurm.")
    network = Network.parse(args.network) if args.network else None
    wanted = _wanted(args)
    if wanted is None:
        read_plan(args.folder)  # so that a mistyped --out makes no folder
    with holding(args.folder, slurm=args.slurm):
        plan = make_plan(args.folder, *wanted) if wanted else read_plan(args.folder)
        plan = replace(plan, network=network or plan.network)
        if not (args.collect or args.trust_code):
            check_stored_models(plan, named=[cell.model for cell in wanted[2]] if wanted else [])
        plan.save()
        if args.slurm and (script := write_scripts(plan)):
            print(f"Wrote the job array. To submit it: {shlex.quote(str(script))} [SBATCH FLAGS]")
            return 0
        try:
            if not args.collect:
                run_cells(plan)
        finally:
            outcomes = collect(plan)
    _print_outcomes(plan, outcomes)
    failed = [outcome for outcome in outcomes if outcome.status == "failed"]
    return 0 if not failed else 2 if all(outcome.bad_input for outcome in failed) else 3


def _wanted(args: argparse.Namespace) -> tuple[Any, ...] | None:
    """The arguments of `make_plan`, or None if the command only goes on with what is stored."""
    axes = {axis: given for axis in AXES if (given := getattr(args, f"each_{axis}")) is not None}
    tuned = {name: given for name in TUNED if (given := getattr(args, f"each_{name}")) is not None}
    for key, values in args.each_option or ():
        tuned.setdefault(OPTION + key, []).extend(values)
    request = Request.gather(args.data, args.config, given_settings(args) | {"trust_code": None})
    if request.data is None:
        if request.given or axes or tuned or args.scalings or args.repeats is not None:
            raise InputError("no data was named. Give it before the flags: instep sweep DATA --out DIR ...")
        return None
    check_data(request.data)
    shared = {name: value for name, value in request.given.items() if name not in (*AXES, "out", "resume")}
    axes = {axis: [request.given[axis]] for axis in AXES if axis in request.given} | axes
    # A ProxyTSPRD config gives each rank's batch, which is weak scaling.
    each_rank = shared.pop("rank_batch_size", None)
    weak = each_rank and "batch_size" not in axes
    if weak:
        axes["batch_size"] = [each_rank]
    repeats = 1 if args.repeats is None else args.repeats
    earlier = read_plan(args.folder).settings if is_own(args.folder / "sweep.json") else None
    shared, tunings = sorted_out(tuned, shared, earlier)
    cells = cells_of(axes, args.scalings or ["weak" if weak else "strong"], repeats, tunings)
    # Every rank of every cell gets the same threads, or more ranks would not mean more cores.
    threads = 1 if args.slurm else thread_budget(max(cell.ranks for cell in cells))
    return request.data, shared, cells, threads


def _words(text: str) -> list[str]:
    return [word.strip() for word in text.split(",") if word.strip()]


def _values(text: str) -> list[Any]:
    return [int(word) if word.isdecimal() else _number(word) for word in _words(text)]


def _number(word: str) -> float | str:
    try:
        return float(word)
    except ValueError:
        return word


def _option(pair: str) -> tuple[str, list[Any]]:
    """Commas part the values only where all are JSON, since one text may hold commas of its own."""
    key, equals, text = pair.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError("it takes KEY=VALUE, such as delays=4 or delays=2,4")
    try:
        return key, json.loads(f"[{text}]") or [text]
    except ValueError:
        return key, [text]


def _print_outcomes(plan: SweepPlan, outcomes: Sequence[Outcome]) -> None:
    width = max(len(outcome.cell.name) for outcome in outcomes)
    print(f"{'run':<{width}}  {'status':<11}  {'windows/s':>10}  {'val MSE':>10}  {'test MSE':>10}")
    for outcome in ranked(outcomes):
        shown = (
            number(outcome.rate, 3),
            number(outcome.validation_error),
            number(outcome.run.figure("test", "mse")),
        )
        figures = "  ".join(f"{text:>10}" for text in shown)
        print(f"{outcome.cell.name:<{width}}  {outcome.status:<11}  {figures}", *outcome.caveats, sep="  ")
    print(f"Table: {plan.folder / 'sweep.csv'}\nReport: {plan.folder / 'report.html'}")
    if any(outcome.status != "done" for outcome in outcomes):
        own = any(":" in outcome.cell.model for outcome in outcomes if outcome.status != "done")
        again = shlex.join(["instep", "sweep", "--out", str(plan.folder), *["--trust-code"] * own])
        print(
            f"instep: {tally(outcomes)}. Logs: {plan.folder / 'logs'}. To run the rest: {again}",
            file=sys.stderr,
        )
