"""Find the command, run it, and turn its outcome into an exit code."""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module

from instep import InputError, InstepError, __version__
from instep._base.spelling import as_flags
from instep._cli.display import showing_logs

# A command is named after its module, which has `configure(parser)` and `main(args)`.
COMMANDS = {
    "forecasting.demo": "train on real airport weather with 2 ranks",
    "inspect": "show what instep reads from your data",
    "forecasting.forecast": "train, and forecast the next rows, in one go",
    "forecasting.backtest": "forecast from past origins, and score the forecasts",
    "forecasting.train": "train a forecaster",
    "forecasting.evaluate": "score a run beside the baselines",
    "forecasting.predict": "forecast the next rows of each series",
    "forecasting.update": "make a new run that has learnt the newest rows too",
    "forecasting.export": "write a run's model as ONNX",
    "modes": "list a record's oscillations, with their damping and shapes",
    "forecasting.detect": "find the events at which measurements leave a run's forecast",
    "simulate": "write synthetic grid or climate data",
    "run": "start any script on N ranks, with the watchdog and logs",
    "forecasting.sweep": "train a grid of settings and compare them",
    "report": "write the page for one run, or for several side by side",
    "storage": "measure how many accelerators your storage keeps busy",
    "doctor": "check this machine, and run a real 2-rank reduction",
    "completion": "print the script that completes these commands in your shell",
}


def build_parser(commands: Sequence[str] | None = None) -> argparse.ArgumentParser:
    """The parser, with the flags of `commands`, or of all, filled in. Only their modules are imported."""
    parser = argparse.ArgumentParser(
        prog="instep", description="Train forecasters on many processes, and keep every rank in step."
    )
    parser.add_argument("--version", action="version", version=f"instep {__version__}")
    subparsers = parser.add_subparsers(dest="subcommand", metavar="COMMAND", required=True)
    for place, summary in COMMANDS.items():
        name = place.rpartition(".")[2]
        # An abbreviation that works today would break when a later release adds a flag.
        subparser = subparsers.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if commands is None or name in commands:
            module = import_module(f"instep._cli.{place}")
            module.configure(subparser)
            subparser.set_defaults(entry=module.main)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    try:
        args = build_parser(words[:1]).parse_args(words)
        with as_flags(), showing_logs():
            return args.entry(args) or 0
    except InstepError as error:
        # Under another launcher every rank has this error, and the watchdog has shown it once.
        if not getattr(error, "shown", False):
            print(f"instep: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 3
    except KeyboardInterrupt as interrupt:
        from instep._ranks.world import current

        if not ((world := current()) and world.rank):  # Under another launcher, rank 0 speaks for all.
            print(f"instep: {str(interrupt) or 'interrupted.'}", file=sys.stderr)
        return 130
