"""What `--exact` gives and costs.

The data is simulated 68-bus scenarios (136 columns). For the bytes, each model trains for an epoch on each
rank count, and the SHA-256 of `weights.safetensors` is compared. The cost is that of smaller slices, of
rounding each one, and of sending float64. It is taken on 2 ranks of one thread, as the CPU seconds of the
whole of rank 0's process, and so leaves out the time that bytes spend on a network. Runs take turns, and each
side's median epoch counts.
"""

import hashlib
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory, mkdtemp
from unittest.mock import patch

import instep
from benchmarks.harness import Figure
from instep._data import simulate_grid
from instep._ranks.launch import Ranks

MODELS = ("lstm", "cnn", "stgcn", "mlp")
COSTS = (("lstm", 1024), ("lstm", 256), ("mlp", 128))


def run():
    preload = ["torch", "instep._forecast.fit.job", "instep._forecast.fit.rank", __name__]
    with TemporaryDirectory() as scratch:
        small, large, digests = Path(scratch, "small"), Path(scratch, "large"), []
        simulate_grid(small, 4, rows=140)
        simulate_grid(large, 4, rows=1113)  # 1,024 windows in each
        for count in (1, 2, 3):
            with Ranks(count, preload=preload, threads=1) as ranks:

                def on_ranks(function, *given):
                    return ranks.run(function, *given, mkdtemp(dir=scratch), folder=scratch)[0]

                digests.append([on_ranks(digest, small, model) for model in MODELS])
                for model, batch in COSTS if count == 2 else ():
                    epochs = {False: [], True: []}
                    for exact in (False, True) * 3:
                        epochs[exact] += on_ranks(epoch_seconds, large, model, batch, exact)
                    slower = median(epochs[True]) / median(epochs[False]) - 1
                    yield Figure(
                        f"Its cost: `{model}`, batch {batch:,}", f"{slower:.1%}", "10%", slower < 0.1
                    )
        same = [model for model, *own in zip(MODELS, *digests, strict=True) if len(set(own)) == 1]
        names = ", ".join(f"`{model}`" for model in same)
        yield Figure("The same bytes on 1, 2 and 3 ranks", names, "all", len(same) == len(MODELS))


def train(data, model, out, **settings):
    given = {"split": "2,1,1", "scaling": "standard", "lookback": 60, "horizon": 30}
    return instep.train(data, model=model, out=out, **given, **settings)


def digest(data, model, out):
    train(data, model, out, exact=True, epochs=1, batch_size=32)
    return hashlib.sha256(Path(out, "weights.safetensors").read_bytes()).hexdigest()


def epoch_seconds(data, model, batch, exact, out):
    with patch("instep._training.loop.perf_counter", time.process_time):
        history = train(data, model, out, exact=exact, batch_size=batch, epochs=6).result["history"]
    return [entry["train_seconds"] for entry in history[1:]]
