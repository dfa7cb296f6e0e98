"""Small specs and batches for the tests that run over every model."""

import numpy as np
import torch

from instep._engines.build import build
from instep._models.catalog import MODELS
from instep._models.contract import Batch, ModelSpec, Solver, Windows

USER_MODEL = "tests.models.examples:Mixer"
EVERY_MODEL = [
    *(name for name, model in MODELS.items() if not model.any_series and name != "seasonal"),
    USER_MODEL,
]
NETWORKS = [name for name in EVERY_MODEL if name == USER_MODEL or not MODELS[name].solver]
STARTS = torch.tensor([0, 1, 2, 3, 7, 30, 31, 70])


class Mixer(torch.nn.Module):
    def __init__(self, lookback, horizon):
        super().__init__()
        self.hidden, self.head = torch.nn.Linear(lookback, 8), torch.nn.Linear(8, horizon)

    def forward(self, windows):
        return self.head(self.hidden(windows.transpose(1, 2)).tanh()).transpose(1, 2)


def ring(nodes):
    step = np.roll(np.eye(nodes), 1, axis=0)
    graph = np.minimum(np.eye(nodes) + step + step.T, 1)
    graph[0, nodes // 2] = graph[nodes // 2, 0] = 0.5  # unequal degrees
    return graph


def small_spec(name, anchor=True, dated=True):
    step_days = 1 / 24 if dated and name == "harmonic" else None
    return ModelSpec(name, 10, lookback=12, horizon=4, anchor=anchor, adjacency=ring(5), step_days=step_days)


def waves(rows, columns, dtype=torch.float64):
    random = np.random.default_rng(0)
    angles = np.arange(rows)[:, None] * random.uniform(0.3, 0.5, columns) + random.uniform(0, 6, columns)
    return torch.tensor(np.sin(angles) + 0.1 * random.normal(size=(rows, columns)), dtype=dtype)


def batch_of(rows, starts, lookback, horizon, scored=None):
    """Of hourly rows with no inputs."""
    beside = {
        "times": (starts[:, None] + torch.arange(lookback + horizon)).double() / 24,
        "past": rows.new_zeros(len(starts), lookback, 0),
        "known": rows.new_zeros(len(starts), lookback + horizon, 0),
        "static": rows.new_zeros(len(starts), 0),
    }
    return Batch(Windows(rows, starts, lookback, beside), Windows(rows, starts + lookback, horizon), scored)


def small_batch(spec, starts=STARTS, dtype=torch.float64, filled=False):
    rows = waves(int(starts.max()) + spec.lookback + spec.horizon, spec.columns, dtype)
    scored = torch.rand(rows.shape, generator=torch.Generator().manual_seed(0)) > 0.2 if filled else None
    return batch_of(rows, starts, spec.lookback, spec.horizon, scored)


def fitted(spec, *batches):
    model = build(spec)
    while model.solve(sum((model.sums(batch) for batch in batches), model.zero_sums())):
        pass
    return model


def ready(spec, **settings):
    """A model with weights of its own: solved, or moved off the initial ones so that no bias is zero."""
    model = build(spec, **settings)
    if isinstance(model, Solver):
        return fitted(spec, small_batch(spec, torch.arange(600)))
    model.weights += 0.02 * torch.randn(len(model.weights), generator=torch.Generator().manual_seed(1))
    return model


def relative_error(found, expected):
    return float((found.double() - expected.double()).norm() / expected.double().norm())


def assert_same_step(model, oracle, batch, tolerance):
    """The forecast, the loss and the gradient of each weight tensor."""
    assert relative_error(model.predict(batch.inputs), oracle.predict(batch.inputs)) < tolerance
    assert abs(model.backward(batch, 8.0) / oracle.backward(batch, 8.0) - 1) < tolerance
    floor = 1e-3 * oracle.gradient.norm()
    for name, expected in oracle.grad.items():
        assert (model.grad[name] - expected).norm() <= tolerance * (expected.norm() + floor), name
