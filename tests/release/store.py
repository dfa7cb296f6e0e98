"""Store this version's runs for every later one to open: python -m tests.release.store

It writes a new folder under `stored`, and never touches one that is there.
"""

import contextlib
import logging
import shutil
import signal
import socket
import tempfile
from pathlib import Path

import instep
from instep._cli.main import main
from tests.forecast.signals import waves

STORED = Path(__file__).parent / "stored"
JOB = {"lookback": 6, "horizon": 2, "epochs": 2, "batch_size": 40, "threads": 1, "graph": "graph.csv"}
# stacked-lstm has the names of lstm, and weights of a megabyte.
MODELS = {
    "lstm": {},
    "cnn": {},
    "stgcn": {"lookback": 12, "model_options": {"channels": [1, 4, 4, 8]}},
    "linear": {},
    "dmd": {},
}


class StopAfterAnEpoch(logging.Handler):
    def emit(self, record):
        if record.getMessage().startswith("epoch 1/"):
            signal.raise_signal(signal.SIGINT)


def write_runs():
    waves(rows=120).round({"load": 1, "frequency": 6, "angle": 3}).to_csv("data.csv", index=False)
    Path("graph.csv").write_text("0,1,0\n1,0,1\n0,1,0\n")
    for model, settings in MODELS.items():
        instep.train("data.csv", model=model, out=model, **JOB | settings)
        assert not main(["predict", model, "data.csv", "--interval", "0.9", "--out", f"{model}/expected.csv"])
        shutil.rmtree(f"{model}/checkpoint", ignore_errors=True)
    logging.getLogger("instep").setLevel(logging.INFO)
    logging.getLogger("instep").addHandler(StopAfterAnEpoch())
    with contextlib.suppress(KeyboardInterrupt):
        instep.train("data.csv", model="cnn", out="stopped", **JOB)
    assert instep.load("stopped").result["status"] == "interrupted"


def leave_out_this_machine():
    for result in Path().glob("*/result.json"):
        text = result.read_text().replace(f"{Path.cwd()}/", "")
        result.write_text(text.replace(f'"{socket.gethostname()}"', '"localhost"'))
        shutil.rmtree(result.with_name("logs"))
        result.with_name("report.html").unlink()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        write_runs()
        leave_out_this_machine()
        shutil.copytree(scratch, STORED / instep.__version__)
