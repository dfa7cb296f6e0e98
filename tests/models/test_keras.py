import os
import subprocess
import sys
from importlib.util import find_spec

import pytest
import torch

from instep._engines.build import build
from instep._models.catalog import MODELS
from tests.models.examples import assert_same_step, ready, small_batch, small_spec

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not find_spec("tensorflow"), reason="needs TensorFlow")]

TWINS = [name for name, model in MODELS.items() if model.keras]
TOLERANCES = {"fp64": 1e-10, "fp32": 1e-4, "fp16": 0.1, "bf16": 0.25, "amp": 0.25}
CASES = [
    (name, precision)
    for name in TWINS
    for precision in TOLERANCES
    if name != "stacked-lstm" or precision == "fp64"  # it has the layers of lstm, and takes far longer
]


@pytest.mark.parametrize(("name", "precision"), CASES)
def test_outputs_and_gradients_equal_pytorchs(name, precision):
    spec = small_spec(name, anchor=precision != "fp32")
    twin = ready(spec, framework="tensorflow", precision=precision)
    oracle = build(spec, precision="fp64", engine="reference")
    oracle.load_state(twin.state())
    batch = small_batch(spec, dtype=twin.weights.dtype, filled=precision != "fp32")
    assert_same_step(twin, oracle, batch, TOLERANCES[precision])
    if TOLERANCES[precision] > 1e-3:
        assert (twin.gradient - oracle.gradient).norm() > 1e-5 * oracle.gradient.norm(), "it ran in float32"


def test_torchs_weights_load_and_no_batch_size_is_traced_again():
    spec = small_spec("stgcn")
    source, twin = ready(spec), build(spec, framework="tensorflow")
    assert twin.weights.equal(build(spec).weights)
    twin.load_state(source.state())
    forecast, traces = twin._forecast, []
    twin._forecast = lambda flat, windows: traces.append(1) or forecast(flat, windows)
    for windows in (1, 3, 37):
        assert_same_step(twin, source, small_batch(spec, torch.arange(windows), torch.float32), 1e-3)
    assert len(traces) == 2  # once to predict, and once to train


def test_a_fresh_process_is_silent_and_keeps_to_its_threads():
    script = """
import torch
torch.set_num_threads(1)
from instep._engines.build import build
from instep._models.contract import *
rows = Windows(torch.ones(9, 2), torch.arange(2), 4)
build(ModelSpec("lstm", 2, 4, 4), framework="tensorflow").backward(Batch(rows, rows), 1.0)
import tensorflow
threading = tensorflow.config.threading
print(threading.get_intra_op_parallelism_threads(), threading.get_inter_op_parallelism_threads())
"""
    environment = {key: value for key, value in os.environ.items() if not key.startswith("TF_")}
    environment["KERAS_BACKEND"] = "jax"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=environment)
    assert (done.stdout, done.stderr) == ("1 1\n", "")
