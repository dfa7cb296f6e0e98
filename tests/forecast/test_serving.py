"""A default or closed-form run forecasts without torch, and as torch does."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.numpy import load_file, save_file

import instep
from instep._models.formulas.layers import GELU
from tests.forecast.signals import waves

SIZES = {"lookback": 48, "horizon": 6, "threads": 1}
ROWS = 400
ROLES = {"target": ["load", "frequency"], "past": ["angle"], "known": ["price"], "static": ["size"]}
JOBS = {
    "auto": {"model": "auto", "epochs": 1, **ROLES},
    "mlp": {"model": "mlp", "epochs": 1, "lookback": 120, **ROLES},
    "mlp in fp64": {"model": "mlp", "epochs": 1, "precision": "fp64"},
    "smoothing": {"model": "smoothing"},
    "harmonic": {"model": "harmonic", **ROLES},
    "linear": {"model": "linear"},
    "linear with inputs": {"model": "linear", "scaling": "series", **ROLES},
    "dmd": {"model": "dmd", "scaling": "standard"},
    "dmd with no noise": {"model": "dmd", "model_options": {"noise": 0, "delays": 4}},
    "graph": {"model": "graph", "graph": "triangle.npy"},
    "seasonal": {"model": "seasonal"},
}
# Any attempt to import it fails, as it would where it is not installed.
WITHOUT_TORCH = """
import sys
sys.modules["torch"] = None
import instep
from instep._cli.main import main
for folder in sys.argv[1:]:
    made = instep.load(folder).predict(f"{folder}.csv", interval=0.9, horizon=14)
    made.to_parquet(f"{folder}.python.parquet")
    flags = ["--interval", "0.9", "--horizon", "14", "--out", f"{folder}.command.parquet"]
    assert main(["predict", folder, f"{folder}.csv", *flags]) == 0
"""


def sites(with_inputs):
    frames = [waves(ROWS + 14, seed=site).assign(site=f"site {site}", size=site) for site in range(3)]
    rows = pd.concat(frames).assign(price=lambda own: np.cos(own.index / 5))
    return rows if with_inputs else rows.drop(columns=["price", "size"])


def awkward(rows):
    """A gap, a wild reading, a stuck sensor and a short series; then rows for the known inputs alone."""
    rows, first, second = rows.copy(), rows["site"] == "site 0", rows["site"] == "site 1"
    rows.loc[first & rows.index.isin(range(370, 375)), "load"] = np.nan
    rows.loc[first & (rows.index == ROWS - 2), "load"] = 90_000
    rows.loc[second & (rows.index > 380), "frequency"] = 60
    rows.loc[rows.index >= ROWS, ["load", "frequency", "angle"]] = np.nan
    return rows[(first | second | (rows.index > 370)) & ((rows.index < ROWS) | ("price" in rows))]


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    np.save(folder / "triangle.npy", 1 - np.eye(3))
    for name, job in JOBS.items():
        rows = sites("known" in job)
        job = job | {"graph": str(folder / job["graph"])} if "graph" in job else job
        instep.train(rows[rows.index < ROWS], series_column="site", out=folder / name, **SIZES | job)
        awkward(rows).to_csv(folder / f"{name}.csv", index=False)
    command = [sys.executable, "-W", "error", "-c", WITHOUT_TORCH, *(str(folder / name) for name in JOBS)]
    ended = subprocess.run(command, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    return folder


@pytest.mark.parametrize("name", JOBS)
def test_with_no_torch_the_forecast_is_the_one_that_torch_gives(served, name):
    run = instep.load(served / name)
    expected = run.predict(served / f"{name}.csv", interval=0.9, horizon=14, runtime="torch")
    single = {member["name"] for member in run.result["model"]["members"]} & {"smoothing", "seasonal", "mlp"}
    tolerance = 1e-4 if single and "fp64" not in name else 1e-6  # the calendar is always in float32
    assert len(expected) == 3 * 14 and {"load_lower", "frequency_upper"} < set(expected)
    for way in ("python", "command"):
        found = pd.read_parquet(served / f"{name}.{way}.parquet")
        assert list(found) == list(expected)
        for column in expected.select_dtypes(float):
            spread = waves()[column.partition("_")[0]].std()
            np.testing.assert_allclose(
                found[column], expected[column], rtol=0, atol=tolerance * spread, equal_nan=False
            )


@pytest.mark.parametrize("name", ["mlp", "smoothing", "linear", "dmd"])
def test_weights_of_another_shape_are_refused(served, name, tmp_path):
    (tmp_path / "result.json").write_bytes((served / name / "result.json").read_bytes())
    weights = load_file(served / name / "weights.safetensors")
    cut = {key: own[..., :1].copy() for key, own in weights.items() if own.ndim}
    save_file(weights | cut, tmp_path / "weights.safetensors")
    with pytest.raises(instep.InputError, match="do not fit"):
        instep.load(tmp_path).predict(served / f"{name}.csv")


def test_gelu_is_torchs_to_the_last_digits_of_float32():
    x = np.append(np.linspace(-12, 12, 4801), [-1e30, 1e30])
    exact = torch.nn.functional.gelu(torch.from_numpy(x)).numpy()
    np.testing.assert_allclose(GELU()(x.astype(np.float32)), exact, rtol=3e-7, atol=3e-7)
