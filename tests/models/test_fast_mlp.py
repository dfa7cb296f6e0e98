"""`mlp` on the compiled engine, against its plain module in float64."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import instep
from instep._engines.build import build
from instep._engines.cpu import mlp as fast_mlp
from instep._jit.target import this_cpu
from instep._models.contract import Batch, ModelSpec, Windows
from instep._models.transform import scaled_batch
from tests.models.examples import assert_same_step, relative_error

pytestmark = pytest.mark.usefixtures("one_thread")

BARE = ModelSpec(
    "mlp", 1, 9, 1, anchor=False, quantiles=(0.1, 0.5, 0.9), loss="pinball", scaling="window", masked=True
)
MONTHLY = replace(BARE, lookback=40, horizon=19, seasons=(12,), step_days=30.4, static=2)
HOURLY = replace(
    BARE,
    lookback=200,
    horizon=25,
    seasons=(24, 168),
    step_days=1 / 24,
    past=2,
    known=3,
    quantiles=(0.025, 0.1, 0.25, 0.5, 0.75, 0.9, 0.975),
)


def raw_batch(spec, count, seed=0):
    """Overlapping windows of one table, some whole, some with gaps, and one with nothing."""
    torch.manual_seed(seed)
    rows, length = (
        60 + 0.01 * torch.randn(999, spec.columns, dtype=torch.float64),
        spec.lookback + spec.horizon,
    )
    starts = torch.randint(len(rows) - length, (count,))
    missing = torch.tensor([0, 0.2, 0.9, 1.0])[torch.arange(count) % 4, None, None]
    beside = {
        "observed": torch.rand(count, spec.lookback, spec.columns) >= missing,
        "past": torch.randn(count, spec.lookback, spec.past),
        "known": torch.randn(count, length, spec.known),
        "static": torch.randn(count, spec.static),
        "times": 2e4 + (starts[:, None] + torch.arange(length)).double() * (spec.step_days or 0),
        "zero": torch.randn(count, 1, spec.columns, dtype=torch.float64),
        "quiet": 1 + torch.rand(count, 1, spec.columns, dtype=torch.float64),
    }
    inputs, targets = (
        Windows(rows, starts, spec.lookback, beside),
        Windows(rows, starts + spec.lookback, spec.horizon),
    )
    return Batch(inputs, targets, torch.rand(rows.shape) > 0.2)


def pair(spec, precision="fp32"):
    fast, plain = build(spec, precision=precision), build(spec, engine="reference", precision="fp64")
    assert (fast.engine, plain.engine) == ("fast", "reference")
    fast.weights += 0.05 * torch.randn(len(fast.weights), generator=torch.Generator().manual_seed(1))
    plain.load_state(fast.state())
    return fast, plain


@pytest.mark.parametrize("spec", [BARE, MONTHLY, HOURLY, replace(HOURLY, columns=3)])
def test_forecast_loss_and_gradients_equal_the_plain_modules(spec):
    fast, plain = pair(spec)
    for count, threads in ((1, 1), (150, 1), (37, 1), (101, 3)):
        torch.set_num_threads(threads)
        batch = scaled_batch(spec, raw_batch(spec, count))
        assert_same_step(fast, plain, batch if count > 1 else replace(batch, scored=None), 2e-5)


@pytest.mark.slow
@pytest.mark.parametrize("vector_bytes", [64, 16], ids=["AVX-512", "NEON"])
def test_the_block_sizes_of_other_cpus_give_the_same_answer(vector_bytes, monkeypatch):
    other = replace(this_cpu("fp32"), vector_bytes=vector_bytes, registers=32)
    monkeypatch.setattr(fast_mlp, "this_cpu", lambda _: other)
    fast, plain = pair(HOURLY)
    assert_same_step(fast, plain, fast.scaled(raw_batch(HOURLY, 70)), 2e-5)


@pytest.mark.slow
@pytest.mark.skipif(not this_cpu("bf16").multiplies_pairs, reason="needs AVX-512 bf16")
def test_bf16_is_close_but_really_rounds():
    (fast, plain), batch = pair(HOURLY, "bf16"), scaled_batch(HOURLY, raw_batch(HOURLY, 150))
    assert_same_step(fast, plain, batch, 5e-2)
    assert relative_error(fast.gradient, plain.gradient) > 1e-3


@pytest.mark.parametrize("spec", [BARE, MONTHLY, HOURLY])
@pytest.mark.parametrize("level", [None, 0.0, 5.0, 1e3], ids=["moving", "zero", "still", "still and far"])
def test_windows_are_filled_and_scaled_as_the_transform_does(spec, level):
    batch = raw_batch(spec, 40)
    if level is not None:
        batch.inputs.rows[:800] = level
        batch.inputs.beside["zero"].zero_()
    found, expected = build(spec).scaled(batch), scaled_batch(spec, batch)
    for part in (
        lambda own: own.inputs.copied_out(),
        lambda own: own.targets.copied_out(),
        lambda own: own.inputs.beside["zero"],
        lambda own: own.scored_cells(),
    ):
        torch.testing.assert_close(part(found).float(), part(expected).float())


@pytest.mark.parametrize("exact", [False, True])
def test_steps_that_are_prepared_together_learn_what_single_steps_do(exact, tmp_path):
    rows = np.sin(np.arange(300)[:, None] / [5, 9]) + np.random.default_rng(0).normal(0, 0.1, (300, 2))
    given = {"model": "mlp", "lookback": 12, "horizon": 3, "epochs": 1, "batch_size": 9, "optimizer": "sgd"}
    fast, plain = (
        instep.train(
            rows, engine=engine, exact=exact and engine == "fast", out=tmp_path / engine, **given
        ).result
        for engine in ("fast", "reference")
    )
    assert fast["model"]["engine"] == "fast"
    for name in ("train_loss", "val_loss"):
        assert fast["history"][0][name] == pytest.approx(plain["history"][0][name], rel=1e-4)


def test_nan_reaches_the_loss_and_leaves_no_trace():
    (used, _), (fresh, _) = pair(MONTHLY), pair(MONTHLY)
    bad, good = (scaled_batch(MONTHLY, raw_batch(MONTHLY, count)) for count in (50, 21))
    bad.inputs.rows[::7] = torch.nan
    assert torch.tensor(used.backward(bad, 1.0)).isnan()
    assert used.backward(good, 1.0) == fresh.backward(good, 1.0)
    assert torch.equal(used.gradient, fresh.gradient)


def test_what_does_not_fit_is_refused_before_the_kernel_reads_it():
    fast, batch = build(MONTHLY), raw_batch(MONTHLY, 8)
    with pytest.raises(IndexError):
        fast.scaled(replace(batch, targets=replace(batch.targets, starts=batch.targets.starts + 999)))
    with pytest.raises(ValueError, match="do not fit"):
        fast.backward(replace(batch, targets=replace(batch.targets, length=3)), 1.0)
    batch.inputs.beside["static"] = torch.zeros(8, 5)
    with pytest.raises(ValueError, match="do not fit"):
        fast.predict(batch.inputs)
