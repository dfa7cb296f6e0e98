"""`horovodrun`'s command line, translated into that of `instep run`. This loads no framework."""

import argparse
import logging
import os
import re
import shlex
import shutil
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from instep import __version__
from instep._base.errors import InputError
from instep._base.extras import require
from instep._base.files import replacing, writing

logger = logging.getLogger(__name__)
Echo = Callable[[int, int, str], None]

_VERSION = f"0.28.1 (Horovod's API, on instep {__version__})"
_BUILD = f"{_VERSION}. Nothing is compiled: it serves the PyTorch, TensorFlow and Keras that are installed."
_SWITCH: dict[str, Any] = {"action": "store_true"}
_WHOLE: dict[str, Any] = {"type": int}
_TRANSLATED: dict[str, dict[str, Any]] = {
    "--num-proc": _WHOLE,
    "-hostfile": {"type": Path, "dest": "horovod_hostfile"},
    "--host-discovery-script": {},
    "--slots-per-host": _WHOLE,
    "--min-np --min-num-proc": _WHOLE,
    "--max-np --max-num-proc": _WHOLE,
    "--ssh-port -p": _WHOLE,
    "--ssh-identity-file -i": {},
    "--network-interfaces --network-interface": {"action": "append"},
    "--start-timeout": _WHOLE,
    "--gloo-timeout-seconds": _WHOLE,
    "--stall-check-warning-time-seconds": _WHOLE,
    "--stall-check-shutdown-time-seconds": _WHOLE,
    "--no-stall-check": _SWITCH,
    "--stall-check": _SWITCH,
    "--verbose": _SWITCH,
    "--output-filename": {"type": Path},
    "--prefix-output-with-timestamp -prefix-timestamp": _SWITCH,
    "--timeline-filename": {},
    "--config-file": {"type": Path},
    "--gloo": _SWITCH,
}
# Flags with no meaning here, by how many values each takes.
_IDLE = {
    0: "mpi jsrun tcp disable-cache log-with-timestamp log-without-timestamp {0}log-hide-timestamp "
    "{0}hierarchical-allreduce {0}hierarchical-allgather {0}torus-allreduce {0}autotune "
    "{0}timeline-mark-cycles {0}mpi-threads-disable",
    1: "fusion-threshold-mb cycle-time-ms cache-capacity autotune-log-file autotune-warmup-samples "
    "autotune-steps-per-sample autotune-bayes-opt-max-samples autotune-gaussian-process-noise "
    "elastic-timeout reset-limit mpi-args binding-args num-nccl-streams thread-affinity log-level",
    2: "blacklist-cooldown-range",
}
_CONFIGURED = {
    ("timeline", "filename"): "timeline_filename",
    ("stall_check", "warning_time_seconds"): "stall_check_warning_time_seconds",
    ("stall_check", "shutdown_time_seconds"): "stall_check_shutdown_time_seconds",
    ("library_options", "gloo_timeout_seconds"): "gloo_timeout_seconds",
}
_ALSO_NAMED = (
    "HOROVOD_RANK=RANK HOROVOD_SIZE=WORLD_SIZE HOROVOD_LOCAL_RANK=LOCAL_RANK "
    "HOROVOD_LOCAL_SIZE=LOCAL_WORLD_SIZE"
)
# horovodrun hands its whole environment to every host. These describe only the one that it runs on.
_OF_THIS_HOST = re.compile(r"(INSTEP|SSH|SLURM|XDG|BASH_FUNC)_.*|HOSTNAME|(OLD)?PWD|TMPDIR|DISPLAY")
_SECONDS_TO_DISCOVER = 60


class _Idle(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        namespace.idle_flags = {**namespace.idle_flags, option_string: values}


def add_flags(parser: argparse.ArgumentParser) -> None:
    """They are left out of --help. The page From Horovod has them."""
    add, hidden = parser.add_argument, argparse.SUPPRESS
    add("-v", "--version", action="version", version=_VERSION, help=hidden)
    add("-cb", "--check-build", action="version", version=_BUILD, help=hidden)
    names = [add(*flags.split(), **how, help=hidden).dest for flags, how in _TRANSLATED.items()]
    for count, flags in _IDLE.items():
        for flag in dict.fromkeys(f"{flags.format('')} {flags.format('no-')}".split()):
            add(f"--{flag}", action=_Idle, nargs=count, dest="idle_flags", help=hidden)
    parser.set_defaults(idle_flags={}, horovod_flags=[*names, "idle_flags"])


def translate(args: argparse.Namespace) -> None:
    """Fill in the flags of `instep run` that were not given. Any of horovodrun's implies --horovod."""
    args.horovod |= any(getattr(args, name) for name in args.horovod_flags)
    if not args.horovod:
        return
    idle = [*args.idle_flags, *(_read_config(args) if args.config_file else [])]
    _place(args)
    _set_patience(args)
    _set_variables(args)
    if args.verbose:
        args.show = "all"
    if args.timeline_filename == "DYNAMIC":  # It only allows start_timeline.
        args.timeline_filename = None
    args.profile |= bool(args.timeline_filename)
    if idle:
        logger.info("These tune Horovod, and have no effect here: %s.", ", ".join(idle))


def environment(variables: dict[str, str]) -> dict[str, str]:
    """On the path, the alias also reaches the processes that a rank starts."""
    inherited = {name: value for name, value in os.environ.items() if not _OF_THIS_HOST.fullmatch(name)}
    variables = inherited | variables
    path = filter(None, [str(Path(__file__).with_name("_alias")), variables.get("PYTHONPATH")])
    return variables | {"PYTHONPATH": os.pathsep.join(path), "INSTEP_ALSO_NAMED": _ALSO_NAMED}


def echo(args: argparse.Namespace, size: int, show: Echo) -> Echo:
    """`show`, with the time before each line and a copy in each rank's files, as asked for."""
    files: dict[tuple[int, int], Path] = {}
    for rank in range(size) if args.output_filename else ():
        folder = args.output_filename / f"rank.{rank:0{len(str(size - 1))}}"
        for stream, name in enumerate(("stdout", "stderr"), 1):
            with writing(path := folder / name):
                files[rank, stream] = path
                path.write_bytes(b"")

    def pass_on(rank: int, stream: int, line: str) -> None:
        line = f"{time.asctime()} {line}" if args.prefix_output_with_timestamp else line
        show(rank, stream, line)
        if path := files.get((rank, stream)):
            with writing(path), path.open("a", encoding="utf-8") as file:
                file.write(line)

    return pass_on


def deliver_timeline(args: argparse.Namespace, trace: Path) -> None:
    if args.timeline_filename and trace.exists():
        with writing(path := Path(args.timeline_filename)), replacing(path) as scratch:
            shutil.copyfile(trace, scratch)


def _place(args: argparse.Namespace) -> None:
    from instep._ranks.launch.hosts import SSH, deal

    args.ranks = args.num_proc if args.ranks is None else args.ranks
    args.hostfile = args.hostfile or args.horovod_hostfile
    if args.host_discovery_script:
        args.hosts = _discover(args.host_discovery_script, args.slots_per_host)
        slots = sum(len(host.ranks) for host in deal(None, args.hosts))
        args.min_np = args.min_np or args.ranks
        args.ranks = max(args.ranks or 1, min(slots, args.max_np or slots))
    args.min_ranks = args.min_ranks or args.min_np
    options = {"-p": args.ssh_port, "-i": args.ssh_identity_file}
    if words := [str(word) for pair in options.items() if pair[1] for word in pair]:
        args.remote_shell = f"{args.remote_shell or SSH} {shlex.join(words)}"


def _discover(script: str, slots: int | None) -> list[str]:
    """The script is a line for the shell, as in Horovod."""
    try:
        done = subprocess.run(
            script, shell=True, capture_output=True, text=True, timeout=_SECONDS_TO_DISCOVER
        )
    except subprocess.TimeoutExpired:
        raise InputError(f"{script} named no host in {_SECONDS_TO_DISCOVER} s. Try it by hand.") from None
    if done.returncode or not done.stdout.split():
        raise InputError(
            f"{script} named no host, and ended with status {done.returncode}. {done.stderr.strip()[-300:]}\n"
            "It must print HOST or HOST:SLOTS on each line."
        )
    return [host if ":" in host else f"{host}:{slots or 1}" for host in done.stdout.split()]


def _set_patience(args: argparse.Namespace) -> None:
    """One timeout covers the start, and every wait after it. No wait that Horovod allows ends the job."""
    from instep._ranks.world.environment import stall_timeout_from

    if args.stall_timeout is not None:
        return
    allowed = args.start_timeout, args.gloo_timeout_seconds, args.stall_check_warning_time_seconds
    if args.no_stall_check:
        args.stall_timeout = float("inf")
    elif args.stall_check_shutdown_time_seconds:
        args.stall_timeout = args.stall_check_shutdown_time_seconds
    elif any(allowed):
        args.stall_timeout = max(stall_timeout_from(None), *filter(None, allowed))


def _set_variables(args: argparse.Namespace) -> None:
    """Earlier entries of `env` give way to later ones, so -x has the last word."""
    given = []
    if interfaces := ",".join(args.network_interfaces or []):
        given += [f"{library}_SOCKET_IFNAME={interfaces}" for library in ("GLOO", "NCCL")]
    given += re.findall(r"(?:^|\s)-x\s+(\w+=\S*)", " ".join(args.idle_flags.get("--mpi-args", [])))
    args.command = args.command[args.command[:1] == ["--"] :]
    while args.command and re.match(r"\w+=", args.command[0]):  # horovodrun gives its command to a shell.
        given.append(args.command.pop(0))
    args.env = given + args.env


def _read_config(args: argparse.Namespace) -> list[str]:
    """Take what has a meaning from the file, unless a flag gives it. Returns the names of the rest."""
    yaml, path = require("yaml", extra="horovod", purpose="--config-file"), args.config_file
    try:
        config = yaml.safe_load(path.read_bytes()) or {}
    except (OSError, yaml.YAMLError) as error:
        raise InputError(f"{path} cannot be read: {getattr(error, 'strerror', error)}.") from error
    if not isinstance(config, dict):
        raise InputError(f"{path} is not a Horovod config file, which has sections such as `params:`.")
    idle = []
    for section, settings in config.items():
        for key, value in settings.items() if isinstance(settings, dict) else ():
            if (section, key) == ("stall_check", "enabled"):
                args.no_stall_check |= not (value or args.stall_check)
            elif not (name := _CONFIGURED.get((section, key))):
                idle.append(f"{section}.{key}")
            elif not isinstance(value, str if section == "timeline" else int | float):
                kind = "a file's name" if section == "timeline" else "a number"
                raise InputError(f"{path} has {section}.{key}: {value!r}. Give {kind}.")
            elif getattr(args, name) is None:
                setattr(args, name, value)
    return idle
