"""The GPU engine: its tensor code on the CPU, its kernels in Triton's interpreter, and all of it on CUDA."""

import itertools
import json
import os
import subprocess
import sys
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import instep
from instep._engines.autograd.network import ReferenceNetwork
from instep._engines.build import build, plain_module
from instep._engines.cuda import device
from instep._engines.cuda.graphs import GraphedNetwork
from instep._engines.cuda.networks import FP32_SHARED_BYTES, RecentRowsCnn, SharedLstm
from instep._models.contract import Batch, ModelSpec
from tests.models.oracle import TOLERANCE, assert_matches_reference, random_batch

pytestmark = pytest.mark.usefixtures("one_thread")

# Triton may live in a folder of its own, so that the other tests run as they do for a user without it.
TRITON_FOLDER = Path(os.environ.get("INSTEP_TEST_TRITON", Path(sys.prefix) / "triton"))
needs_triton = pytest.mark.skipif(
    not (find_spec("triton") or TRITON_FOLDER.is_dir()),
    reason=f"pip install --no-deps --target {TRITON_FOLDER} triton",
)

ENGINES = {"lstm": SharedLstm, "stacked-lstm": GraphedNetwork, "cnn": RecentRowsCnn}
WAVES = np.sin(np.arange(300)[:, None] / [5, 9])
SMALL = {"lookback": 8, "horizon": 2, "batch_size": 50, "epochs": 2, "precision": "fp64"}


def plain_recurrence(projected, offsets, w_hidden, places, steps):
    hidden = cell = projected.new_zeros(len(places), w_hidden.shape[1])
    for step in range(steps):
        i, f, g, o = (projected[places + step] + offsets + hidden.to(w_hidden) @ w_hidden.T).chunk(4, 1)
        cell = f.sigmoid() * cell + i.sigmoid() * g.tanh()
        hidden = o.sigmoid() * cell.tanh()
    return hidden


def shared_lstm(spec, precision="fp64", recurrence=plain_recurrence):
    network = SharedLstm(spec, plain_module(spec), precision, "cpu")
    network.recurrence = recurrence
    return network


def moved_on(batch, windows):
    """The same number of other windows, in the same table."""
    inputs, targets = (replace(own, starts=own.starts[windows]) for own in (batch.inputs, batch.targets))
    return Batch(inputs, targets, batch.scored)


@settings(max_examples=20)
@given(st.integers(1, 7), st.booleans(), st.integers(1, 30), st.sampled_from([1, 4, 40]), st.integers(0, 2))
def test_shared_rows_match_the_reference(lookback, anchor, count, run, spread):
    spec = ModelSpec("lstm", 5, lookback, 2, anchor)
    assert_matches_reference(
        shared_lstm(spec), random_batch(spec, count, run=run, spread=spread, masked=True), 1e-12
    )


@pytest.mark.parametrize("precision", ["amp", "bf16", "fp16"])
def test_shared_rows_in_low_precision(precision):
    spec = ModelSpec("lstm", 5, 6, 2)
    batch = random_batch(spec, 12, run=4, precision=precision)
    assert_matches_reference(shared_lstm(spec, precision), batch, TOLERANCE[precision], scale=100.0)


def test_a_table_that_is_not_resident_still_works():
    spec = ModelSpec("lstm", 5, 6, 2)
    assert_matches_reference(shared_lstm(spec, "fp32"), random_batch(spec, 12, run=4, precision="fp64"), 1e-5)


def test_the_cnn_needs_only_its_last_rows():
    spec = ModelSpec("cnn", 5, 9, 2)
    assert_matches_reference(
        RecentRowsCnn(spec, plain_module(spec), "fp64", "cpu"), random_batch(spec, 9), 1e-12
    )


@pytest.mark.parametrize("stages", [1, 2])
def test_a_captured_step_sees_new_windows_weights_and_scale(stages):
    """Here a "graph" is the step itself, which like a real one can see only the tensors it was given."""
    spec, captured = ModelSpec("lstm", 5, 6, 2), []
    network, everything = shared_lstm(spec), random_batch(spec, 40, run=40, masked=True)
    network.capture = lambda step, count: captured.append(count) or step
    network.after_head = (lambda: None) if stages == 2 else None
    for first in range(4):
        network.weights.mul_(1.1)
        assert_matches_reference(
            network, moved_on(everything, slice(first, first + 8)), 1e-12, scale=first + 1.0
        )
    assert captured == [stages]


@pytest.mark.parametrize(("name", "engine"), ENGINES.items())
def test_the_head_is_final_between_the_stages(name, engine):
    spec, between = ModelSpec(name, 3, 4, 2), []
    network = shared_lstm(spec) if name == "lstm" else engine(spec, plain_module(spec), "fp64", "cpu")
    network.after_head = lambda: between.append(network.gradient.clone())
    assert_matches_reference(network, random_batch(spec, 5, masked=True), 1e-12)
    ((body, head),) = (seen.tensor_split([network.head_start]) for seen in between)
    assert body.isnan().all()
    assert torch.equal(head, torch.cat([network.grad["head.weight"].flatten(), network.grad["head.bias"]]))


@pytest.mark.parametrize("name", ["lstm", "cnn", "cnn2d", "stgcn"])
def test_no_step_reads_a_value_or_mixes_devices(name):
    """Tensors on `meta` have no values, and refuse those of the CPU: as strict as a CUDA graph is."""
    spec = ModelSpec(name, 4, 20, 2, adjacency=np.ones((2, 2)), options={"features": 2})
    network = ENGINES.get(name, ReferenceNetwork)(spec, plain_module(spec), "fp32", "meta")
    batch = random_batch(spec, 6, run=2, masked=True, precision="fp32", device="meta")
    if name == "lstm":
        network.recurrence = plain_recurrence
        network.plan(batch.inputs)
    assert network._step(batch, 1.0).is_meta
    assert network.predict(batch.inputs).shape == (6, 2, 4)


def test_the_gemm_rate_counts_two_operations_a_product(monkeypatch):
    monkeypatch.setattr(device, "perf_counter", itertools.count(step=0.5).__next__)
    assert device.gemm_rate("cpu", "amp", size=8) == 2 * 8**3 / 0.5


def train_with_overlap(folder):
    """One rank of `instep.train`, with the GPU engine's tensor code on the CPU."""
    from instep._engines import build as engines

    engines.build = lambda spec, **_: shared_lstm(spec)
    return instep.train(WAVES, out=folder, overlap=True, profile=True, **SMALL).result["test"]["mse"]


@pytest.mark.slow
def test_an_overlapped_reduction_gives_the_same_run(tmp_path):
    """The last batch holds one window, so the other ranks send a head that they did not compute."""
    alone = instep.train(WAVES, out=tmp_path / "alone", model="lstm", engine="reference", **SMALL).result
    assert alone["data"]["windows"]["train"] % SMALL["batch_size"] == 1
    errors = instep.launch(partial(train_with_overlap, tmp_path / "three"), ranks=3)
    assert errors == pytest.approx([alone["test"]["mse"]] * 3, rel=1e-9)
    assert "head gradients" in (tmp_path / "three/trace.json").read_text()


def interpret_kernels():
    from instep._engines.cuda.recurrence import recurrence

    for lookback, count, anchor, precision in [
        (5, 21, True, "fp32"),
        (1, 1, False, "fp32"),
        (3, 6, True, "fp16"),
    ]:
        spec = ModelSpec("lstm", 5, lookback, 2, anchor)
        batch = random_batch(spec, count, run=4, spread=2, precision=precision)
        assert_matches_reference(shared_lstm(spec, precision, recurrence), batch, TOLERANCE[precision], 100.0)


def compile_kernels():
    """To machine code for an A100, which needs no device."""
    import triton
    from triton.backends.compiler import GPUTarget

    from instep._engines.cuda import recurrence

    constants = {"STEPS": 60, "WIDTH": 64, "WINDOWS": recurrence.WINDOWS, "KEEP": True, "GATES": 256}
    types = dict.fromkeys(constants, "constexpr") | dict.fromkeys(["places", "firsts", "ends"], "*i64")
    types["count"] = "i32"
    for kernel in (recurrence.forward_kernel, recurrence.backward_kernel, recurrence.gather_kernel):
        signature = {name: types.get(name, "*fp32") for name in kernel.arg_names}
        source = triton.compiler.ASTSource(
            kernel, signature, {k: v for k, v in constants.items() if k in signature}
        )
        code = triton.compile(source, target=GPUTarget("cuda", 80, 32), options=recurrence.LAUNCH)
        assert code.asm["cubin"]
        assert code.metadata.shared <= FP32_SHARED_BYTES


@pytest.mark.slow
@needs_triton
@pytest.mark.parametrize(("check", "interpret"), [("interpret_kernels", "1"), ("compile_kernels", "0")])
def test_triton_kernels_without_a_device(check, interpret, tmp_path):
    path = os.pathsep.join([*sys.path, str(TRITON_FOLDER)])
    environment = {"PYTHONPATH": path, "TRITON_INTERPRET": interpret, "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-c", f"from tests.models.test_gpu_engine import {check}; {check}()"]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.gpu
@pytest.mark.parametrize("switch", ["reference", "triton", "cudnn", "two stages"])
@pytest.mark.parametrize("precision", list(TOLERANCE))
@pytest.mark.parametrize("name", ["lstm", "stacked-lstm", "cnn"])
def test_on_cuda_eager_captured_and_replayed_steps_match_the_cpu(name, precision, switch, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    spec = ModelSpec(name, 136, 20, 5)
    network = build(
        spec, precision=precision, device="cuda:0", gpu_engine=switch.replace("two stages", "triton")
    )
    assert network.engine == ("reference" if switch == "reference" else "fast")
    if switch == "two stages":
        network.after_head = lambda: None
    everything = random_batch(spec, 64, run=8, masked=True, precision=precision, device="cuda:0")
    for first in (0, 0, 8, 16):
        batch = moved_on(everything, slice(first, first + 40))
        assert_matches_reference(network, batch, 10 * TOLERANCE[precision], scale=100.0 + first)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("model", "ranks", "switches"),
    [
        *((model, 1, []) for model in ("lstm", "cnn2d", "linear", "dmd")),
        ("lstm", 2, []),
        ("lstm", 1, ["--gpu-engine=triton"]),
        ("lstm", 2, ["--gpu-engine=triton", "--overlap"]),
        ("cnn", 2, ["--gpu-engine=triton", "--overlap"]),
    ],
)
def test_on_cuda_a_whole_run_matches_the_cpu(model, ranks, switches, tmp_path, instep_command):
    """Two ranks reduce through NCCL where there are two devices, and through gloo on one."""
    np.save(tmp_path / "waves.npy", WAVES)
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in SMALL.items()]
    flags += [f"--model={model}", f"--ranks={ranks}", "--device=cuda", "--profile", "--json"]
    done = instep_command("train", "waves.npy", *flags, *switches, cwd=tmp_path)
    found = json.loads(done.stdout)
    expected = instep.train(WAVES, model=model, engine="reference", out=tmp_path / "cpu", **SMALL).result
    assert found["test"]["mse"] == pytest.approx(expected["test"]["mse"], rel=1e-6, abs=1e-12)
    assert found["system"]["gpu"] == torch.cuda.get_device_name()
    assert found["speed"]["gemm_flops_per_second"] > 0
    assert all(account["peak_device_bytes"] > 0 for account in found["ranks"])


def test_the_gpu_engine_is_not_the_default():
    assert build(ModelSpec("lstm", 3, 5, 2), device="meta").engine == "reference"
