"""The loop on a learner whose every gradient is known."""

import math
import signal

import numpy as np
import pytest
import torch

import instep
from instep._base.order import Order, share
from instep._training.checkpoints import Checkpoints
from instep._training.loop import Diverged, Loop, Schedule


class Table:
    """Sample i has the gradient `rows[i]`, which overflows like fp16 above `ceiling`."""

    tallies = 2

    def __init__(self, rows, ceiling=math.inf, loss=1.0):
        self.rows, self.ceiling, self.loss = torch.as_tensor(rows), ceiling, loss
        self.gradient = torch.zeros(self.rows.shape[1], dtype=self.rows.dtype)
        self.updates = []

    def load(self, epoch, batch, part, parts):
        return share(batch, part, parts) or None

    def backward(self, samples, scale):
        self.gradient.copy_(scale * self.rows[samples.start : samples.stop].sum(0))
        self.gradient[self.gradient.abs() > self.ceiling] = math.inf
        return self.loss * len(samples), len(samples)

    def update(self, gradient, step):
        self.updates.append((step, gradient.tolist()))

    def end_epoch(self, epoch, totals):
        return {}

    def first_bad_tensor(self, gradient):
        return "the table"


def run(table, batch_size, epochs=1, **plan):
    order = Order(len(table.rows), batch_size)
    return Loop(table, Schedule(epochs, order.steps, order.batch, **plan), instep.init()).run()


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("size", [1e-4, 1, 1e9, 1e30])
def test_each_update_is_the_mean_over_its_batch_the_short_last_one_too(exact, size):
    rows = size * np.random.default_rng(0).normal(size=(23, 5))
    table = Table(rows)
    progress = run(table, 10, exact=exact)
    expected = [rows[start : start + 10].mean(0) for start in (0, 10, 20)]
    np.testing.assert_allclose([update for _, update in table.updates], expected, rtol=0, atol=1e-7 * size)
    assert progress.history[0]["train_loss"] == pytest.approx(1, abs=1e-7 * max(1, size))


def test_ranks_skip_an_overflow_together_until_the_scale_fits():
    def on_each_rank(exact):
        rows = np.ones((8, 1))
        rows[7] = 100  # only the last rank overflows
        table = Table(rows, ceiling=65504)
        return run(table, 8, epochs=5, scale_loss=True, exact=exact).skipped_steps, table.updates

    outcomes = instep.launch(lambda: [on_each_rank(False), on_each_rank(True)], ranks=2)
    expected = (1, [(step, [107 / 8]) for step in range(1, 5)])
    assert outcomes == [[expected, expected]] * 2


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("scale_loss", [False, True])
def test_a_loss_that_stays_non_finite_stops_the_run(exact, scale_loss):
    table = Table(np.ones((50, 2)), loss=math.nan)
    with pytest.raises(Diverged, match=r"step 2 \(epoch 1\): the loss is nan, and the table"):
        run(table, 5, exact=exact, scale_loss=scale_loss)
    assert not table.updates


def test_a_diverged_run_keeps_the_checkpoints_from_before_its_loss_grew(tmp_path):
    table, order = Table(np.ones((20, 1))), Order(20, 1)
    losses = iter([2, 0.5, 30, 1, 1e5, 1e12, 1e30, *[math.inf] * 12])  # after each update
    table.update = lambda *_: setattr(table, "loss", next(losses))
    table.state = lambda: {"loss": torch.tensor(table.loss)}
    schedule = Schedule(1, order.steps, order.batch, checkpoint_every=1)
    with pytest.raises(Diverged, match="from before the loss grew"):
        Loop(table, schedule, instep.init(), Checkpoints(tmp_path)).run()
    assert [path.name for path in tmp_path.iterdir()] == ["step-000000004.safetensors"]


def test_a_signal_during_the_last_validation_is_not_lost():
    table = Table(np.ones((4, 1)))
    table.end_epoch = lambda *_: signal.raise_signal(signal.SIGTERM) or {}
    with pytest.raises(KeyboardInterrupt, match="after step 2"):
        run(table, 2)


def test_a_second_ctrl_c_does_not_wait_for_the_step():
    table = Table(np.ones((4, 1)))
    table.load = lambda *_: [signal.raise_signal(signal.SIGINT) for _ in range(2)]
    with pytest.raises(KeyboardInterrupt):
        run(table, 2)
    assert not table.updates


def test_the_callers_random_state_is_kept():
    before = torch.get_rng_state()
    run(Table(np.ones((4, 1))), 2)
    assert torch.get_rng_state().equal(before)
