"""Store a sample of each format, with what it must give, for later releases: python -m tests.release.store

Run it at a release. It adds to that version's folder under `stored`, and touches no sample that is there.
"""

import contextlib
import json
import logging
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import instep
from tests.forecast.signals import waves
from tests.release import manual, names
from tests.spark.sessions import session

STORED = Path(__file__).parent / "stored"
JOB = {"lookback": 6, "horizon": 2, "epochs": 2, "batch_size": 40, "threads": 1}
# stacked-lstm has the names of lstm, and weights of a megabyte.
MODELS = {
    "lstm": {},
    "cnn": {},
    "stgcn": {"lookback": 12, "model_options": {"channels": [1, 4, 4, 8]}},
    "linear": {},
    "dmd": {},
    "auto": {"model": "auto"},
    "own": {"model": "stored_models:Mixer", "model_options": {"hidden": 4}},
}
MODULE = """import torch


class Mixer(torch.nn.Module):
    def __init__(self, lookback, horizon, hidden=128):
        super().__init__()
        self.layers = torch.nn.Sequential(
            torch.nn.Linear(lookback, hidden), torch.nn.GELU(), torch.nn.Linear(hidden, horizon)
        )

    def forward(self, windows):
        return self.layers(windows.transpose(1, 2)).transpose(1, 2)
"""
WORKLOAD = """format = 1
metric.au = 0.01
train.epochs = 1
accelerators = { h100 = 0.001 }
reader = { batch_size = 1, read_threads = 1 }
dataset = { format = "npz", num_files_train = 2, num_samples_per_file = 2, record_length = 256 }
"""
FILE_FORMATS = ("tfrecord", "npz", "npy", "hdf5", "parquet")


def command(line, *more, expect=0):
    done = subprocess.run([sys.executable, "-m", "instep", *line.split(), *more])
    assert done.returncode == expect, line


def write_data():
    waves(rows=120).round({"load": 1, "frequency": 6, "angle": 3}).to_csv("data.csv", index=False)
    Path("graph.csv").write_text("0,1,0\n1,0,1\n0,1,0\n")
    Path("stored_models.py").write_text(MODULE)
    shops = []
    for seed, (shop, rows, level) in enumerate([("kiosk", 70, 0.01), ("mall", 90, 10), ("shop", 60, 1)]):
        frame = waves(rows, seed=seed)
        frame = frame.assign(shop=shop, sales=frame["load"] * level, visits=50 + 9 * frame["angle"])
        frame.loc[[10, 11, rows - 9], "sales"] = frame.loc[[25, rows - 3], "visits"] = np.nan
        shops.append(frame.drop(index=[33, *range(40, 40 + 8 * seed % 16)]))  # a short gap, and a long one
    pd.concat(shops)[["shop", "time", "sales", "visits"]].round({"sales": 2, "visits": 2}).to_csv(
        "shops.csv", index=False
    )


def finished(name, data="data.csv", **settings):
    instep.train(data, out=name, **JOB | settings)
    command(f"predict {name} {data} --interval 0.9 --out {name}/expected.csv")
    shutil.rmtree(f"{name}/checkpoint", ignore_errors=True)


def stopped(name, networks, **settings):
    """Stopped after the first epoch of the last of `networks` networks."""
    firsts = []

    class Stop(logging.Handler):
        def emit(self, record):
            if "epoch 1/" in record.getMessage():
                firsts.append(record)
                if len(firsts) == networks:
                    signal.raise_signal(signal.SIGINT)

    logger, handler = logging.getLogger("instep"), Stop()
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    with contextlib.suppress(KeyboardInterrupt):
        instep.train("data.csv", out=name, **JOB | settings)
    logger.removeHandler(handler)
    assert instep.load(name).result["status"] == "interrupted"
    for folder in Path(name).glob("checkpoint/*/"):
        for older in sorted(folder.iterdir())[:-1]:
            older.unlink()


def write_runs():
    for name, settings in MODELS.items():
        finished(name, **{"graph": "graph.csv", "model": name} if "model" not in settings else {}, **settings)
    finished("shops", "shops.csv", model="linear")
    stopped("stopped", 1, model="cnn", graph="graph.csv")
    stopped("auto-stopped", 2, model="auto")
    command("export linear --out linear.onnx")


def write_jobs():
    Path("job.py").write_text(
        "import sys\nimport instep\n\nworld = instep.init()\n"
        "with world.phase('read'):\n    print('rank', world.rank)\nworld.barrier()\n"
        "if world.rank == 1 and sys.argv[1:]:\n    sys.exit(7)\nworld.barrier()\n"
    )
    command("run -n 2 --profile --out profiled --", sys.executable, "job.py")
    command("run -n 2 --out failed --", sys.executable, "job.py", "fail", expect=3)
    Path("job.py").unlink()


def write_cache():
    os.environ["INSTEP_CACHE"] = str(Path("converted").absolute())
    command("inspect shops.csv --cache always")
    next(Path("converted").rglob("dataset.json")).parent.rename("cache")
    shutil.rmtree("converted")


def write_loader():
    from instep.loader import Loader

    Path("loader").mkdir()
    pd.DataFrame({"row": np.arange(50)}).to_parquet("loader/rows.parquet", row_group_size=8)
    loader = Loader("loader/rows.parquet", batch_size=4, shuffle=True, seed=3, framework="numpy")
    list(loader)
    batches = iter(loader)
    for _ in range(5):
        next(batches)
    Path("loader/state.json").write_text(json.dumps(loader.state_dict()))
    epochs = [[row for inputs, _ in each for row in inputs["row"].tolist()] for each in (batches, loader)]
    Path("loader/expected.json").write_text(json.dumps(epochs))


def write_sweep():
    """One run is done, and one is still to come."""
    flags = "--lookback 6 --horizon 2 --threads 1 --out sweep"
    command(f"sweep data.csv --model linear {flags}")
    command(f"sweep data.csv --model linear,dmd {flags} --collect")


def write_storage():
    Path("storage").mkdir()
    Path("storage/workload.toml").write_text(WORKLOAD)
    flags = "-w storage/workload.toml -g h100 -c open -n 1 -p dataset.data_folder=storage/data"
    for name in FILE_FORMATS:
        command(f"storage datagen {flags} dataset.format={name}")
    command(f"storage run {flags} -r storage/results/run1")
    command("storage reportgen -r storage/results", expect=2)  # A result takes five runs.


def write_spark():
    import keras
    import torch

    from instep.spark import KerasEstimator, TorchEstimator

    torch.manual_seed(0)
    keras.utils.set_random_seed(0)
    rows = [([i / 8, (i % 3) / 2], i / 4 - i % 3) for i in range(8)]
    usual = {"num_proc": 1, "feature_cols": ["x"], "label_cols": ["y"], "global_batch_size": 4, "verbose": 0}
    net = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.Tanh(), torch.nn.Linear(3, 1))
    twin = keras.Sequential([keras.Input((2,)), keras.layers.Dense(3, "tanh"), keras.layers.Dense(1)])
    estimators = {
        "torch": TorchEstimator(
            model=net, optimizer=torch.optim.Adam(net.parameters()), loss=torch.nn.MSELoss(), **usual
        ),
        "keras": KerasEstimator(model=twin, optimizer=keras.optimizers.Adam(), loss="mse", **usual),
    }
    expected = {"rows": rows}
    with tempfile.TemporaryDirectory() as scratch, session("local[1]", Path(scratch)) as spark:
        frame = spark.createDataFrame(rows, ["x", "y"])
        for name, estimator in estimators.items():
            estimator.save(str(Path(f"spark/{name}-estimator").absolute()))
            model = estimator.fit(frame)
            model.save(str(Path(f"spark/{name}-model").absolute()))
            outputs = [row.y__output for row in model.transform(frame).collect()]
            expected[name] = {"outputs": outputs, "history": model.getHistory()}
    Path("spark/expected.json").write_text(json.dumps(expected))
    for checksum in Path("spark").rglob(".*.crc"):
        checksum.unlink()


def write_manual():
    Path("manual").mkdir()
    for page in manual.PAGES:
        if programs := [
            each.markdown() for each in manual.examples(page) if each.language in manual.PROGRAMS
        ]:
            Path("manual", page.name).write_text("\n".join(programs))
    Path("manual/names.txt").write_text("".join(f"{name}\n" for name in names.shown(manual.PAGES)))


def leave_out_this_machine():
    """And all pages but one, which are large and can be made again."""
    for page in set(Path().rglob("*.html")) - {Path("profiled/report.html")}:
        page.unlink()
    for folder in [
        *Path().rglob("__pycache__"),
        *(path.with_name("logs") for path in Path().glob("*/result.json")),
    ]:
        shutil.rmtree(folder)
    host, here = socket.gethostname(), str(Path.cwd())
    changes = {f"{here}/": "", here: ".", sys.executable: "python"}
    changes |= {f"{Path(module.__file__).parents[1]}/": "" for module in (instep, logging)}
    changes |= {
        form.format(host): form.format("localhost") for form in ('"{}"', "({})", "({},", ">{}<", " {} ")
    }
    for path in Path().rglob("*.*"):
        if path.suffix in (".json", ".log", ".csv", ".html", ".txt"):
            text = path.read_bytes()
            for old, new in changes.items():
                text = text.replace(old.encode(), new.encode())
            path.write_bytes(text)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        for write in (
            write_data,
            write_runs,
            write_jobs,
            write_cache,
            write_loader,
            write_sweep,
            write_storage,
            write_spark,
            write_manual,
        ):
            write()
        leave_out_this_machine()
        (kept := STORED / instep.__version__).mkdir(exist_ok=True)
        for sample in Path().iterdir():
            if not (kept / sample.name).exists():
                shutil.move(sample, kept)
