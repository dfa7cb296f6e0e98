"""Random batches, and the comparison of any engine with the reference engine in float64."""

import torch

from instep._engines.build import build
from instep._models.contract import Batch, Windows

# Relative to each tensor's norm. The 16-bit ones allow a few roundings of 2**-9 and 2**-12.
TOLERANCE = {"fp64": 1e-12, "fp32": 1e-5, "amp": 3e-2, "bf16": 3e-2, "fp16": 4e-3}


def random_batch(spec, count, *, run=1, spread=3, masked=False, precision="fp64", seed=0, device="cpu"):
    """Runs of `run` windows that overlap, touch or lie apart, from the table's first row to its last."""
    random = torch.Generator().manual_seed(seed)
    gaps = torch.randint(0, spread * spec.lookback + 1, (count,), generator=random)
    gaps[torch.arange(count) % run != 0] = 1
    starts = gaps.cumsum(0) - gaps[0]
    shape = (int(starts[-1]) + spec.lookback + spec.horizon, spec.columns)
    rows = torch.randn(shape, generator=random).to(
        device, torch.float64 if precision == "fp64" else torch.float32
    )
    scored = (torch.rand(shape, generator=random) < 0.7).to(device) if masked else None
    return Batch(
        Windows(rows, starts, spec.lookback), Windows(rows, starts + spec.lookback, spec.horizon), scored
    )


def assert_matches_reference(network, batch, tolerance, scale=3.0):
    reference = build(network.spec, engine="reference", precision="fp64")
    reference.load_state(network.state())
    network.gradient.fill_(torch.nan)
    loss, expected = network.backward(batch, scale), reference.backward(batch, scale)
    assert abs(loss - expected) <= tolerance * expected
    for name, gradient in reference.grad.items():
        assert_near(network.grad[name], gradient, tolerance, name)
    assert_near(network.predict(batch.inputs), reference.predict(batch.inputs), tolerance, "forecast")


def assert_near(found, expected, tolerance, name):
    error = torch.linalg.vector_norm(found.cpu().double() - expected.cpu())
    assert error <= tolerance * expected.norm().item() + 1e-18, f"{name}: {error} of {expected.norm()}"
