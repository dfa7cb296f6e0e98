"""Seeded faults.

There are 1,000 trials, or as many as `FAULT_TRIALS` says, on 2 to 4 ranks with a stall timeout of 4 s. One
rank raises, is killed, crashes, exits early, is stopped, holds the GIL, sleeps, spins, or reduces under
another name, dtype or shape. Ranks are forked from a process that has already imported torch. Two trials
run at a time.

A third of the trials are in unedited DistributedDataParallel, Lightning and Horovod scripts, at a line drawn
at random. The rest are in `instep.train` of an LSTM with `--exact` and a checkpoint every third step, at a
function call drawn at random from those of one stage: connecting, start-up, the steps, validation, writing a
checkpoint, or the final scores. In one in twelve of these, a whole `instep train` command gets SIGKILL or
SIGTERM at a random time instead. Each is then resumed on another number of ranks, and its
`weights.safetensors` is compared with that of an uninterrupted run on one rank.

Times run from the fault until the last rank is gone. A job that is still running after 60 s counts as a hang.
A rank has no heartbeat before it calls instep's `init`, so one that holds the GIL then is called busy.
A SIGKILL is put down to the out-of-memory killer if that has just struck on the same host.
"""

import json
import os
import random
import re
import secrets
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain, product
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import psutil

import instep
from benchmarks.harness import Figure, extra_packages
from benchmarks.ranks.fault_injection import (
    DEATHS,
    MISMATCHES,
    SCRIPTS,
    SIGNALS,
    STALLS,
    Fault,
    run_script,
    train,
)
from instep._ranks.launch import Ranks
from instep._ranks.launch.ranks import call_watched

SEED, TRIALS = 0, int(os.environ.get("FAULT_TRIALS", 1000))
AT_ONCE = 2  # campaigns, since much of a trial is waiting
LIGHTNING = ("lightning==2.6.6", "lightning-utilities==0.15.3", "torchmetrics==1.9.0")
STALL_TIMEOUT, HANG_SECONDS = 4, 60
SIZES = (1, 2, 3, 4)
SETTINGS = {"model": "lstm", "lookback": 8, "horizon": 2, "batch_size": 64, "epochs": 3, "exact": True}
SETTINGS |= {"checkpoint_every": 3, "stall_timeout": STALL_TIMEOUT}
PRELOAD = [
    "torch",
    "pandas",
    "pyarrow.csv",
    "instep._forecast.fit.job",
    "instep._forecast.fit.rank",
    train.__module__,
]
CAUSES = {"raise": "raised", "SIGKILL": "signal", "crash": "signal", "exit": "exited", "SIGSTOP": "stopped"}
CAUSES |= {"gil": "frozen", "sleep": "busy", "spin": "busy"} | dict.fromkeys(MISMATCHES, "mismatch")


@dataclass
class Trial:
    kind: str
    stage: str
    seconds: float = 0.0
    hung: bool = False
    named: bool = True
    explained: bool = True
    left_behind: int = 0
    resumed: bool = False


class Hang(Exception):
    pass


def run() -> Iterator[Figure]:
    extra_packages("lightning", *LIGHTNING)
    with ProcessPoolExecutor(AT_ONCE, get_context("spawn")) as pool:
        trials = list(chain(*pool.map(strike, [range(first, TRIALS, AT_ONCE) for first in range(AT_ONCE)])))
    yield from figures(trials)


def strike(numbers: range) -> list[Trial]:
    with TemporaryDirectory() as folder, ExitStack() as stack:
        campaign, trials = Campaign(Path(folder), stack), []
        kinds = [*DEATHS, *STALLS, *DEATHS, *MISMATCHES]
        for number in numbers:
            draw, turn = random.Random(f"{SEED} {number}"), number // 3
            if number % 3 == 0:
                # 11 kinds and 3 scripts: every 33 turns have each pair once.
                kind = (*DEATHS, *STALLS, *MISMATCHES)[turn % 11]
                trials.append(campaign.strike_script(list(SCRIPTS)[turn % 3], kind, draw))
            elif number % 18 == 1:
                trials.append(campaign.strike_command(("SIGKILL", "SIGTERM")[number // 18 % 2], draw))
            else:
                trials.append(campaign.strike_rank(kinds[(number - turn) % len(kinds)], draw))
            print(number, trials[-1], file=sys.stderr)
    return trials


def figures(trials: list[Trial]) -> Iterator[Figure]:
    stages = Counter(trial.stage for trial in trials)
    counts = ", ".join(f"{stage} {count}" for stage, count in stages.most_common())
    yield Figure("Faults, by stage or script", f"{len(trials):,}: {counts}")
    hangs, left = sum(trial.hung for trial in trials), sum(trial.left_behind for trial in trials)
    yield Figure("Hangs", str(hangs), "0", hangs == 0)
    in_ranks = [trial for trial in trials if trial.stage != "command"]
    named, resumed = sum(trial.named for trial in in_ranks), sum(trial.resumed for trial in trials)
    yield Figure("The right rank named", f"{named} of {len(in_ranks)}", "all", named == len(in_ranks))
    wrong = [f"{trial.kind} in {trial.stage}" for trial in in_ranks if not trial.explained]
    but = f"; not for {', '.join(f'{what} ({n})' for what, n in Counter(wrong).items())}" if wrong else ""
    yield Figure("The exact cause named", f"{len(in_ranks) - len(wrong)} of {len(in_ranks)}{but}")
    own = sum(trial.stage not in SCRIPTS for trial in trials)
    yield Figure("instep's own, resumed to the same bytes", f"{resumed} of {own}", "all", resumed == own)
    yield Figure("Processes left behind", str(left), "0", left == 0)
    for what, kinds, allowed in (
        ("a rank raises, dies or exits", DEATHS, 5),
        ("a mismatch", MISMATCHES, STALL_TIMEOUT + 5),
        ("a stall", STALLS, STALL_TIMEOUT + 5),
    ):
        seconds = [trial.seconds for trial in in_ranks if trial.kind in kinds]
        if not seconds:
            continue
        measured = f"median {np.median(seconds):.2f} s, at most {max(seconds):.2f} s"
        yield Figure(f"Time to end after {what}", measured, f"{allowed} s", max(seconds) <= allowed)


class Campaign:
    def __init__(self, scratch: Path, stack: ExitStack) -> None:
        self.data, self.out, self.scratch = scratch / "waves.csv", scratch / "run", scratch
        rows = np.sin(np.arange(400)[:, None] / [5, 11, 17])
        np.savetxt(self.data, rows, delimiter=",", header="a,b,c", comments="")
        # Every process of a job inherits this, however far it strays.
        self.mark = os.environ["FAULT_CAMPAIGN"] = secrets.token_hex(8)
        options = {"preload": PRELOAD, "threads": 1, "stall_timeout": STALL_TIMEOUT}
        self.teams = {size: stack.enter_context(Ranks(size, **options)) for size in SIZES}
        sys.path.append(str(extra_packages("lightning", *LIGHTNING)))
        options["preload"] = ["torch", "torch._dynamo", "lightning", train.__module__]
        self.script_teams = {size: stack.enter_context(Ranks(size, **options)) for size in SIZES[1:]}
        for team in (*self.teams.values(), *self.script_teams.values()):
            team.run(int, folder=scratch / "launcher")  # Its imports are not part of any trial's time.
        self.calls, self.lines = {}, {}
        for size in SIZES:
            shutil.rmtree(self.out, ignore_errors=True)
            self.calls[size] = self._train(size, None, counting=True)
            if size == 1:
                self.expected = self._weights()
        for name, size in product(SCRIPTS, self.script_teams):
            self.lines[name, size] = min(self._run_script(name, size, None))
        self.agents = self._processes()

    def strike_script(self, name: str, kind: str, draw: random.Random) -> Trial:
        size = draw.choice(SIZES[2:] if kind in MISMATCHES else SIZES[1:])
        line = draw.randrange(int(0.9 * self.lines[name, size]))
        fault = Fault(kind, draw.randrange(size), name, line, self.scratch / "struck")
        return self._clear(self._strike(fault, size, partial(self._run_script, name, size, fault)))

    def strike_rank(self, kind: str, draw: random.Random) -> Trial:
        size = draw.choice(SIZES[2:] if kind in MISMATCHES else SIZES[1:])  # Two ranks have no majority.
        stages = ["connect", "start-up", "step", "step", "evaluate", "checkpoint", "checkpoint", "finish"]
        stage = "step" if kind in MISMATCHES else draw.choice(stages)
        rank = 0 if stage == "checkpoint" else draw.randrange(size)
        calls = self.calls[size][rank]
        count = calls[stage, "code"] + calls[stage, "collective"] * (kind in SIGNALS)
        # After a job's last collective nobody waits for a rank, so there is nothing to mismatch or hold up.
        reach = 0.5 if stage == "finish" else 0.9
        fault = Fault(kind, rank, stage, draw.randrange(int(reach * count)), self.scratch / "struck")
        shutil.rmtree(self.out, ignore_errors=True)
        return self._resume(self._strike(fault, size, partial(self._train, size, fault)), size, draw)

    def _strike(self, fault: Fault, size: int, job: Callable[[], object]) -> Trial:
        kind, rank = fault.kind, fault.rank
        trial = Trial(kind, fault.stage, named=False, explained=False)
        fault.record.unlink(missing_ok=True)
        try:
            job()
            said = "The job finished."
        except Hang:
            trial.hung, said = True, "The job hung."
        except instep.RankError as error:
            said, failure = str(error), error.failure
            trial.named, trial.explained = failure["ranks"] == [rank], failure["cause"] == CAUSES[kind]
            if kind in (*STALLS, *MISMATCHES):
                trial.named &= bool(
                    failure["collective"] and re.search(f"(Rank {rank} is|  rank {rank}: .*) at ", said)
                )
        if not fault.record.exists():
            print(f"{fault} on {size} ranks never struck:\n{said}", file=sys.stderr)
            return trial
        ended, struck = time.time(), json.loads(fault.record.read_text())
        trial.seconds = ended - struck["time"]
        if not (trial.named and trial.explained):
            print(f"{fault} on {size} ranks, at {struck['line']}:\n{said}", file=sys.stderr)
        return trial

    def strike_command(self, kind: str, draw: random.Random) -> Trial:
        size, trial = draw.choice(SIZES[1:]), Trial(kind, "command")
        command = [sys.executable, "-m", "instep", "train", self.data, "--out", self.out, "--ranks", size]
        for name, value in SETTINGS.items():
            command += [f"--{name.replace('_', '-')}", *([] if value is True else [value])]
        # Imports take most of so short a job, so the moment is drawn from what the folder shows.
        sign = draw.choice(["scratch", "logs", "result.json", "checkpoint", "checkpoint"])
        shutil.rmtree(self.out, ignore_errors=True)
        with subprocess.Popen(
            list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        ) as job:
            while not list(self.out.glob(f"*{sign}")):
                if job.poll() is not None:
                    raise RuntimeError(f"{command} ended with {job.returncode} before it was struck")
                time.sleep(0.005)
            time.sleep(draw.uniform(0, 0.03))
            job.send_signal(signal.Signals[kind])
            began = time.monotonic()
            try:
                job.wait(HANG_SECONDS)
            except subprocess.TimeoutExpired:
                trial.hung = True
                job.kill()
        while self._processes() - self.agents and time.monotonic() < began + 5:
            time.sleep(0.05)
        trial.seconds = time.monotonic() - began
        return self._resume(trial, size, draw)

    def _clear(self, trial: Trial) -> Trial:
        for process in self._processes() - self.agents:
            trial.left_behind += 1
            with suppress(psutil.Error):
                process.kill()
        return trial

    def _resume(self, trial: Trial, size: int, draw: random.Random) -> Trial:
        self._clear(trial)
        try:
            self._train(draw.choice([other for other in SIZES if other != size]), None)
            trial.resumed = self._weights() == self.expected
        except (instep.InstepError, Hang) as error:
            print(f"The resume failed: {error!r}", file=sys.stderr)
        return trial

    def _train(self, size: int, fault: Fault | None, counting: bool = False) -> list[Counter]:
        settings = SETTINGS | {"out": self.out, "resume": True}
        with _deadline(HANG_SECONDS * (10 if counting else 1)):  # Counting calls slows every rank.
            return self.teams[size].run(
                train, self.data, settings, fault, counting, folder=self.scratch / "launcher"
            )

    def _run_script(self, name: str, size: int, fault: Fault | None) -> list[int]:
        with _deadline(HANG_SECONDS):
            return self.script_teams[size].run(
                call_watched, run_script, (name, fault), {}, folder=self.scratch / "launcher"
            )

    def _weights(self) -> bytes:
        return (self.out / "weights.safetensors").read_bytes()

    def _processes(self) -> set[psutil.Process]:
        found = set()
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("FAULT_CAMPAIGN") == self.mark:
                    found.add(process)
        return found


@contextmanager
def _deadline(seconds: int) -> Iterator[None]:
    def expire(*_: object) -> None:
        raise Hang

    signal.signal(signal.SIGALRM, expire)
    signal.alarm(seconds)
    try:
        yield
    finally:
        signal.alarm(0)
