import pytest
import torch

from instep._training.optimizers import OPTIMIZERS, cosine_schedule

PLAIN = {"adam": torch.optim.Adam, "adagrad": torch.optim.Adagrad, "sgd": torch.optim.SGD}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_steps_equal_torch_optim_also_across_a_restore(name):
    generator = torch.Generator().manual_seed(0)
    weights = torch.randn(50, dtype=torch.float64, generator=generator)
    expected = weights.clone().requires_grad_()
    ours, plain = OPTIMIZERS[name](weights), PLAIN[name]([expected], lr=0.05)
    for step in range(12):
        if step == 5:
            state, ours = ours.state(), OPTIMIZERS[name](weights)
            ours.load_state(state)
        gradient = torch.randn(50, dtype=torch.float64, generator=generator) * 10.0 ** -(step % 9)
        expected.grad = gradient.clone()
        plain.step()
        ours.step(gradient, 0.05)
    torch.testing.assert_close(weights, expected.detach(), rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("steps", [1, 2, 19, 20, 21, 1000])
def test_the_schedule_rises_to_one_and_then_only_falls(steps):
    shares = [cosine_schedule(step, steps) for step in range(steps)]
    peak = shares.index(max(shares))
    assert shares[peak] == pytest.approx(1)
    assert shares[:peak] == sorted(shares[:peak])
    assert shares[peak:] == sorted(shares[peak:], reverse=True)
    assert min(shares) > 0
