"""Horovod scripts on instep, beside Horovod.

The same two scripts run unedited under `mpiexec` with Horovod 0.28.1 at its default settings, and under
`instep run --horovod`: 2 ranks of one thread. Horovod has the frameworks that it is built for, torch 2.1 and
TensorFlow 2.15, so a training step also compares those with the newer ones. Times are the
best of three runs, taken in turns. A difference is the largest in any array on any rank, over that array's
largest value. Between epochs Keras 3 builds its `tf.data` iterator twice, with or without instep, where
Keras 2 keeps one. An epoch here has only 20 steps, so `fit` is timed with that pause and without it.
"""

import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

import numpy as np

from benchmarks.harness import Figure, rival_conda
from benchmarks.training.jobs import horovod_prefix

TIMED = {
    "cnn": "PyTorch step, 5 convolutions",
    "deep": "PyTorch step, 82 small tensors",
    "wide": "PyTorch step, 17 MB of gradients",
    "number": "`allreduce` of one number",
    "named": "100 named `allreduce_async_`, in opposite orders",
    "tape": "`tf.function` step with `DistributedGradientTape`",
    "fit": "Keras `fit` step, with the four callbacks",
    "within": "The same, from an epoch's first step to its last",
}
ONE_THREAD = dict.fromkeys(
    ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS"), "1"
)


def outcome(script: str, prefix: Path | None, scratch: str, *words: str, ranks: int = 2) -> dict:
    """What the script saves, under the Horovod in `prefix`, or else under instep."""
    folder = Path(mkdtemp(dir=scratch))
    ours = [sys.executable, "-m", "instep", "run", "--horovod", "-np", ranks, "--out", folder, sys.executable]
    launch = [prefix / "bin/mpiexec", "-n", ranks, prefix / "bin/python"] if prefix else ours
    command = [*launch, Path(__file__).with_name(script), folder / "saved.npz", *words]
    done = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, env=os.environ | ONE_THREAD
    )
    if done.returncode:
        raise RuntimeError(f"{command} ended with {done.returncode}:\n{done.stderr}")
    return dict(np.load(folder / "saved.npz"))


def differences(ours: dict, theirs: dict) -> dict[str, float]:
    assert {k: (v.shape, v.dtype.kind) for k, v in ours.items()} == {
        k: (v.shape, v.dtype.kind) for k, v in theirs.items()
    }
    return {
        name: float(abs(ours[name] - value).max(initial=0) / (abs(value).max(initial=0) or 1))
        for name, value in theirs.items()
        if name.startswith("same/")
    }


def run() -> Iterator[Figure]:
    tensorflow = rival_conda(
        "horovod-tensorflow", "horovod=0.28.1=cpu_mpi_mpich*", "tensorflow=2.15.*=cpu*", "numpy<2"
    )
    jobs = [
        ("PyTorch", "horovod_torch_script.py", horovod_prefix()),
        ("TensorFlow", "horovod_keras_script.py", tensorflow),
    ]
    with TemporaryDirectory() as scratch:
        for framework, script, prefix in jobs:
            pairs = [[outcome(script, side, scratch, "timed") for side in (None, prefix)] for _ in range(3)]
            apart = differences(*pairs[0])
            for what, weights in (("weights after training", True), ("other results and gradients", False)):
                found = [value for name, value in apart.items() if name.startswith("same/weights") == weights]
                measured = f"differ by {max(found):.0e} at most, in {len(found)} arrays"
                yield Figure(f"{framework}: {what}", measured, "rounding (1e-5)", max(found) < 1e-5)
            for name, what in TIMED.items():
                if (key := f"seconds/{name}") in pairs[0][0]:
                    ours, theirs = (1000 * min(pair[side][key] for pair in pairs) for side in (0, 1))
                    measured = f"{theirs / ours:.2f} times as fast ({ours:.3g} ms against {theirs:.3g})"
                    yield Figure(what, measured, "at least 1", bool(ours <= theirs))
