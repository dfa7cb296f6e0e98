"""Find the command, run it, and turn its outcome into an exit code."""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module

from instep import InputError, InstepError, __version__
from instep._cli.display import showing_logs

# Each module has `configure(parser)` and `main(args)`. Only the chosen one is imported.
COMMANDS = {
    "demo": "train on real airport weather with 2 ranks",
    "inspect": "show what instep reads from your data",
    "forecast": "train, and forecast the next rows, in one go",
    "backtest": "forecast from past origins, and score the forecasts",
    "train": "train a forecaster",
    "evaluate": "score a run beside the baselines",
    "predict": "forecast the next rows of each series",
    "update": "make a new run that has learnt the newest rows too",
    "export": "write a run's model as ONNX",
    "modes": "list a record's oscillations, with their damping and shapes",
    "detect": "find the events at which measurements leave a run's forecast",
    "simulate": "write synthetic grid or climate data",
    "run": "start any script on N ranks, with the watchdog and logs",
    "sweep": "train a grid of settings and compare them",
    "report": "write the page for one run, or for several side by side",
    "storage": "measure how many accelerators your storage keeps busy",
    "doctor": "check this machine, and run a real 2-rank reduction",
    "completion": "print the script that completes these commands in your shell",
}


def build_parser(commands: Sequence[str] = tuple(COMMANDS)) -> argparse.ArgumentParser:
    """The parser, with the flags of `commands` filled in."""
    parser = argparse.ArgumentParser(
        prog="instep", description="Train forecasters on many processes, and keep every rank in step."
    )
    parser.add_argument("--version", action="version", version=f"instep {__version__}")
    subparsers = parser.add_subparsers(dest="subcommand", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        # An abbreviation that works today would break when a later release adds a flag.
        subparser = subparsers.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if name in commands:
            module = import_module(f"instep._cli.{name}")
            module.configure(subparser)
            subparser.set_defaults(entry=module.main)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    try:
        args = build_parser(words[:1]).parse_args(words)
        with showing_logs():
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
