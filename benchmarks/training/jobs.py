"""Whole training jobs, instep's and the plain rival's, each in its own processes."""

import json
import os
import statistics
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from tempfile import mkdtemp

import numpy as np

from benchmarks.harness import Figure, rival_conda
from instep._data import simulate_grid
from instep._forecast.config.settings import Settings
from instep._forecast.problem.preparation import prepare

PLAIN = Path(__file__).with_name("plain_forecaster.py")
BATCH = 1024


@dataclass(frozen=True)
class Workload:
    data: Path
    split: str
    scratch: Path

    def ours(self, **settings: object) -> dict:
        """result.json of `instep train`."""
        command = [sys.executable, "-m", "instep", "train", self.data, "--split", self.split, "--json"]
        for name, value in {"model": "lstm", **settings, "out": mkdtemp(dir=self.scratch)}.items():
            command += [f"--{name.replace('_', '-')}", *([] if value is True else [str(value)])]
        return json.loads(_output(command))

    def timed(self, model: str, epochs: int, **settings: object) -> dict:
        """The same, with the batch and the threads that `plain` has."""
        return self.ours(**{"model": model, "epochs": epochs, "batch_size": BATCH, "threads": 1} | settings)

    def plain(self, model: str, epochs: int, seed: int = 0, strategy: str = "") -> list[dict]:
        """The rival's history, on one thread, or with a `strategy` on 2 ranks of one thread."""
        script = [PLAIN, self._windows(), model, epochs, BATCH, seed, *[strategy] * bool(strategy)]
        if strategy == "horovod":
            prefix = horovod_prefix()
            command = [prefix / "bin/mpiexec", "-n", 2, prefix / "bin/python", *script]
        elif strategy == "ddp":
            command = [sys.executable, "-m", "instep", "run", "-n", 2, "--out", mkdtemp(dir=self.scratch)]
            command += ["--", sys.executable, *script]
        else:
            command = [sys.executable, *script]
        printed = _output(command, OMP_NUM_THREADS="1", MKL_NUM_THREADS="1").splitlines()[-1]
        return json.loads(printed[printed.index("[{") :])

    def _windows(self) -> Path:
        path = self.scratch / f"{self.data.stem}.npz"
        if not path.exists():
            prepared = prepare([self.data], Settings.from_mapping({"model": "lstm", "split": self.split}), 1)
            parts = {name: prepared.origins(name) for name in ("train", "val")}
            starts = {
                name: part.rows(np.arange(len(part))) - prepared.problem.lookback
                for name, part in parts.items()
            }
            np.savez(
                path,
                table=prepared.problem.scaling.apply(prepared.dataset.values).astype("float32"),
                **starts,
            )
        return path


def simulated_grid(scratch: Path) -> Workload:
    simulate_grid(scratch / "simulated", 8, rows=1113)  # 1,024 windows in each
    return Workload(scratch / "simulated", "6,1,1", scratch)


def horovod_prefix() -> Path:
    return rival_conda("horovod", "horovod=0.28.1=cpu_mpi_mpich*", "pytorch=2.1.*=cpu*", "numpy<2")


def epoch_seconds(history: list[dict]) -> float:
    """The median training time of the epochs after the first."""
    return statistics.median(entry["train_seconds"] for entry in history[1:])


def rate(result: dict) -> float:
    return result["data"]["windows"]["train"] / epoch_seconds(result["history"])


def beside(what: str, result: dict, rival: list[dict], target: float) -> Figure:
    ratio = epoch_seconds(rival) / epoch_seconds(result["history"])
    return at_least(what, f"{rate(result):,.0f} against {rate(result) / ratio:,.0f} windows/s", ratio, target)


def at_least(what: str, detail: str, ratio: float, target: float) -> Figure:
    return Figure(what, f"**{ratio:.2f} times** ({detail})", f"{target:g} times", ratio >= target)


def _output(command: list, **environment: str) -> str:
    done = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, env=os.environ | environment
    )
    if done.returncode:
        raise RuntimeError(f"{command} ended with {done.returncode}:\n{done.stderr}")
    return done.stdout
