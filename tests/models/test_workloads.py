"""The models through `instep.train`, on real data."""

from importlib.util import find_spec

import numpy as np
import pytest

import instep
from benchmarks.training import bench_matrix

pytestmark = pytest.mark.slow

# Each model and each precision in both frameworks, and each model on both kinds of data.
COVERING_CELLS = [
    ("grid", "stgcn", "torch", "fp16"),
    ("climate", "cnn2d", "torch", "bf16"),
    ("climate", "lstm", "torch", "amp"),
    ("grid", "cnn", "torch", "fp64"),
    ("climate", "stgcn", "torch", "fp32"),
    ("grid", "lstm", "tensorflow", "fp16"),
    ("climate", "cnn", "tensorflow", "bf16"),
    ("climate", "stgcn", "tensorflow", "amp"),
    ("climate", "cnn2d", "tensorflow", "fp64"),
    ("grid", "cnn2d", "tensorflow", "fp32"),
]


@pytest.mark.skipif(not find_spec("tensorflow"), reason="needs TensorFlow")
def test_a_covering_part_of_the_matrix_finishes_on_two_ranks(real_data, tmp_path):
    settings = bench_matrix.workloads(real_data / "grid", tmp_path, stations=5)
    assert bench_matrix.failed_cells(COVERING_CELLS, settings, tmp_path) == []


def test_fp16_is_close_to_fp32_whatever_the_units(real_data, tmp_path):
    figures = list(bench_matrix.fp16_figures(real_data / "grid/scenarios", tmp_path, "torch", epochs=4))
    assert [figure.met for figure in figures] == [True, True], figures


@pytest.mark.parametrize(
    ("model", "noise", "most"),
    [("linear", 0, 0.00005), ("dmd", 0, 0.0004), ("linear", None, 0.003), ("dmd", None, 0.0004)],
)
def test_solved_models_on_the_grid_and_their_onnx_forecasts(model, noise, most, real_data, tmp_path):
    scenarios = real_data / "grid/scenarios"
    run = instep.train(
        scenarios, model=model, model_options={"noise": noise}, split="8,1,1", out=tmp_path / "run"
    )
    assert run.result["test"]["mse"] < most
    pytest.importorskip("onnxruntime")
    columns, spread = run.result["data"]["columns"], run.result["scaling"]["scale"]
    plain, exported = (run.predict(scenarios, runtime=runtime)[columns] for runtime in ("torch", "onnx"))
    assert np.abs((plain - exported) / spread).to_numpy().max() < 1e-4
