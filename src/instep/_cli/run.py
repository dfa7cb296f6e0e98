"""instep run: any command on N ranks, with the watchdog, logs and clean-up."""

import argparse
import json
import logging
import os
import sys
from functools import partial
from pathlib import Path

from instep._base.errors import InputError
from instep.compat.horovod import _horovodrun

logger = logging.getLogger(__name__)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "instep run -n N [options] -- COMMAND..."
    parser.epilog = "While it runs, Ctrl-\\ or SIGUSR1 prints every rank's stack."
    add = parser.add_argument
    add(
        "-n", "-np", "--ranks", type=int, metavar="N", help="how many ranks (default: the hosts' slots, or 1)"
    )
    hosts = parser.add_mutually_exclusive_group().add_argument
    hosts("-H", "--hosts", metavar="HOST[:SLOTS],...", help="where to start them (default: here)")
    hosts("--hostfile", type=Path, metavar="FILE", help="a host on each line, such as $PBS_NODEFILE")
    add("--remote-shell", metavar="COMMAND", help="what reaches a host: like ssh, or with {host} in it")
    add("-x", "--env", action="append", default=[], metavar="NAME[=VALUE]", help="a variable for every rank")
    add("--threads", type=int, metavar="N", help="threads for each rank (default: its share of the cores)")
    add("--backend", choices=("auto", "gloo", "nccl"), default="auto", help="the default for instep.init()")
    add("--device", choices=("cpu", "cuda", "auto"), default="cpu", help="the default for instep.init()")
    add("--stall-timeout", type=float, metavar="SECONDS", help="how long a rank may keep others waiting (60)")
    add("--max-restarts", type=int, default=0, metavar="N", help="start again after a failure, up to N times")
    add("--min-ranks", type=int, metavar="N", help="go on without lost ranks or hosts, while N ranks remain")
    add("--out", type=Path, metavar="DIR", help="for logs and failure.json (default: a new folder in runs/)")
    add("--horovod", action="store_true", help="stand in for Horovod, and take horovodrun's flags")
    add("--profile", action="store_true", help="write trace.json, and say where the time went")
    add(
        "--show",
        choices=("prints", "all", "first", "none"),
        default="prints",
        help="what to show besides logging it: every rank's stdout and rank 0's stderr (default), "
        "everything, only rank 0, or nothing",
    )
    _horovodrun.add_flags(parser)
    add("command", nargs=argparse.REMAINDER, metavar="COMMAND", help="the program and its arguments")


def main(args: argparse.Namespace) -> None:
    from instep._ranks.launch import Ranks
    from instep._ranks.launch.hosts import read_hostfile
    from instep._runs import claim, holds_logs, new_folder

    _horovodrun.translate(args)
    command = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not command:
        raise InputError("There is no command to run. For example: instep run -n 2 -- python train.py")
    variables = dict(map(_variable, args.env))
    ranks = Ranks(
        args.ranks,
        preload=(),
        threads=args.threads,
        backend=args.backend,
        device=args.device,
        stall_timeout=args.stall_timeout,
        hosts=read_hostfile(args.hostfile) if args.hostfile else args.hosts,
        remote_shell=args.remote_shell,
        max_restarts=args.max_restarts,
        min_ranks=args.min_ranks,
        environment=_horovodrun.environment(variables) if args.horovod else variables,
    )
    ranks.check_command(command)
    folder = args.out or new_folder("runs", "run", date_first=False)
    with claim(
        folder, writes=["logs", "failure.json", *["trace.json", "report.html"] * args.profile]
    ) as held:
        if holds_logs(folder) or any((folder / name).exists() for name in ("failure.json", "result.json")):
            raise InputError(f"{folder} already holds a run. Choose another --out, or remove it.")
        traces = held.scratch / "traces"
        environment = held.environment | ({"INSTEP_TRACE": str(traces)} if args.profile else {})
        echo = _horovodrun.echo(args, ranks.size, partial(_show, args.show))
        try:
            with ranks:
                ranks.run_command(command, folder=folder, echo=echo, environment=environment)
        finally:
            if args.profile:
                _report_profile(folder, traces)
                _horovodrun.deliver_timeline(args, folder / "trace.json")


def _variable(text: str) -> tuple[str, str]:
    name, given, value = text.partition("=")
    if not name or not (given or name in os.environ):
        raise InputError(f"--env {text}: no such variable is set here. Write NAME=VALUE, or export it first.")
    return name, value if given else os.environ[name]


def _show(what: str, rank: int, stream: int, line: str) -> None:
    if what == "all" or (what == "prints" and stream == 1) or (what != "none" and rank == 0):
        target = sys.stdout if stream == 1 else sys.stderr
        try:
            print(f"[{rank}] {line}" if rank else line, end="", file=target, flush=True)
        except BrokenPipeError:  # As after `| head`. The job goes on, and the logs have it all.
            os.dup2(os.open(os.devnull, os.O_WRONLY), target.fileno())
        except UnicodeEncodeError:
            print(line.encode("ascii", "backslashreplace").decode(), end="", file=target, flush=True)


def _report_profile(folder: Path, traces: Path) -> None:
    from instep._report import diagnose_ranks, merge_traces, write_report
    from instep._runs import check_replaceable

    accounts = [json.loads(path.read_bytes())["account"] for path in traces.glob("rank-*.json")]
    if not accounts:
        logger.warning("There is no trace: a rank writes one as it exits, if it has called instep.init().")
        return
    for name in ("trace.json", "report.html"):
        check_replaceable(folder / name)  # The command may have written one of its own.
    merge_traces(traces, folder / "trace.json")
    for sentence in diagnose_ranks(sorted(accounts, key=lambda account: account["rank"]))["sentences"]:
        logger.info("%s", sentence)
    write_report([folder], folder / "report.html")
    logger.info("Report: %s. Open %s in ui.perfetto.dev.", folder / "report.html", folder / "trace.json")
