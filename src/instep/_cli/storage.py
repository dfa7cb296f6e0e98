"""instep storage: MLPerf Storage's commands and flags."""

import argparse
import math
from collections.abc import Callable
from pathlib import Path

_COMMANDS = {
    "datasize": "work out how many files a valid run needs",
    "datagen": "generate the data set, or finish generating it",
    "run": "run the benchmark",
    "configview": "print a workload's parameters, as a file that --workload takes",
    "reportgen": "check that five runs agree, and report them as one result",
}


def configure(parser: argparse.ArgumentParser) -> None:
    commands = parser.add_subparsers(dest="action", metavar="COMMAND", required=True)
    datasize, datagen, run, configview, reportgen = (
        commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        for name, summary in _COMMANDS.items()
    )
    for command in (datasize, datagen, run, configview):
        _add_workload_flags(command)
    for command, category in ((datagen, "closed"), (run, "closed"), (configview, "open")):
        command.add_argument(
            "-c", "--category", choices=("closed", "open"), default=category, help=f"default: {category}"
        )
    for command in (datagen, run):
        _add_cluster_flags(command)
    for command in (datasize, run, configview, reportgen):
        command.add_argument("--json", action="store_true", help="print JSON, and nothing else")

    add = datasize.add_argument
    add("-n", "--num-accelerators", type=_count, required=True, metavar="N", help="on all hosts together")
    add("-c", "--num-client-hosts", type=_count, default=1, metavar="N", help="default: 1")
    add("-m", "--client-host-memory-in-gb", type=_positive, metavar="GIB", help="default: this host's")

    add = datagen.add_argument
    add("-n", "--num-parallel", type=_count, metavar="N", help="processes (default: one for each core)")
    add("-r", "--results-dir", type=Path, metavar="DIR", help="keep the logs, in DIR/datagen")

    add = run.add_argument
    add("-n", "--num-accelerators", type=_count, metavar="N", help="on all hosts together; each is a rank")
    add("-r", "--results-dir", type=Path, metavar="DIR", help="default: a new folder under results/")
    add("--find-max", action="store_true", help="search for the most accelerators that pass, up to -n")
    add("--direct", action="store_true", help="read with O_DIRECT, past the page cache")
    add("--evict", action="store_true", help="drop the data set from the page cache before each epoch")
    add("--no-verify", dest="verify", action="store_false", help="read every byte, but skip the checksums")
    add("--profile", action="store_true", help="write trace.json, for Perfetto")
    add("--scale", type=_scale, default=1.0, help="checkpoint workloads: a fraction of their size, or auto")
    add("--keep-checkpoints", action="store_true", help="leave the checkpoints in place afterwards")

    reportgen.add_argument(
        "-r", "--results-dir", type=Path, required=True, metavar="DIR", help="holds run1, run2 and so on"
    )


def _add_workload_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "-w",
        "--workload",
        required=True,
        help="cosmoflow, resnet50, retinanet, unet3d, forecast, llama3-{8b,70b,405b,1t}, or a TOML file",
    )
    add("-g", "--accelerator-type", type=str.lower, metavar="TYPE", help="a100, h100, b200 or mi355")
    add("--from-run", type=Path, metavar="RUN", help="for the forecast workload: a folder of `instep train`")
    add(
        "-p",
        "--param",
        action="extend",
        nargs="+",
        default=[],
        metavar="KEY=VALUE",
        help="change a parameter; configview lists them",
    )


def _add_cluster_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-s", "--hosts", nargs="+", default=[], metavar="HOST[:RANKS]", help="with commas or spaces between")
    add("--remote-shell", metavar="COMMAND", help="how other hosts are reached (default: ssh)")
    add("--stall-timeout", type=float, metavar="SECONDS", help="default: 60; inf waits for ever")


def _number(meaning: str, allowed: Callable[[float], bool]) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            number = float(text)
        except ValueError:
            number = math.nan
        if not allowed(number):
            raise argparse.ArgumentTypeError(f"{text!r} is not {meaning}")
        return number

    return parse


_positive = _number("a positive number", lambda number: 0 < number < 1e12)


def _count(text: str) -> int:
    return int(_number("a whole number from 1 to 100,000", lambda n: 1 <= n <= 1e5 and n.is_integer())(text))


def _scale(text: str) -> float | str:
    return text if text == "auto" else _number("auto, or a fraction up to 1", lambda n: 0 < n <= 1)(text)


def main(args: argparse.Namespace) -> None:
    from instep._cli import storage_commands

    getattr(storage_commands, args.action)(args)
