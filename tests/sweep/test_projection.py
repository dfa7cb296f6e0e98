import math

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from instep import InputError
from instep._sweep.projection import PAYLOAD, RANK_COUNTS, Costs, Network, fit_costs

GRADIENT = 1_000_000


def run(ranks, batch, fixed=0.002, per_window=1e-4, handling=0.001, hosts=1, cores=8, backend="gloo"):
    """The result of a machine that follows the model exactly, and whose first epoch is slow."""
    windows, epochs = 4096, 4
    steps = windows // batch
    reduce = 2 * (ranks - 1) / ranks * handling
    epoch = steps * (fixed + per_window * batch / ranks + reduce)
    account = {"windows": windows * epochs / ranks, "seconds": {"communicate": reduce * steps * epochs}}
    return {
        "config": {"batch_size": batch},
        "data": {"windows": {"train": windows}},
        "history": [{"train_seconds": epoch + 9}] + [{"train_seconds": epoch}] * (epochs - 1),
        "speed": {"gradient_bytes": GRADIENT},
        "system": {"cores": cores, "backend": backend},
        "ranks": [account | {"host": rank % hosts, "threads": 1} for rank in range(ranks)],
    }


@given(st.floats(1e-5, 0.1), st.floats(1e-6, 1e-2), st.floats(1e-5, 0.1))
def test_the_fit_recovers_known_costs(fixed, per_window, handling):
    assume(1.5 * handling < 99 * (fixed + 64 * per_window))  # a step is taken to be at least 1% compute
    costs = fit_costs([run(ranks, 256, fixed, per_window, handling) for ranks in (1, 2, 4)])
    assert (costs.fixed, costs.per_window, costs.handling) == pytest.approx((fixed, per_window, handling))


def test_a_step_worked_by_hand():
    network = Network(8e9 / PAYLOAD, 50e-6)  # a gradient takes 1 ms on the wire
    step = fit_costs([run(1, 256), run(2, 256)]).step(4, 1024, network)
    assert step.compute == pytest.approx(0.002 + 256e-4)
    assert step.reduce == pytest.approx(1.5 * (0.001 + 0.001) + 6 * 50e-6)
    tree = fit_costs([run(1, 256), run(2, 256, backend="nccl")]).step(1024, 1024, network)
    assert tree.reduce == pytest.approx(2 * 1023 / 1024 * 0.002 + 20 * 50e-6)


def test_a_model_that_draws_its_windows_costs_the_same_on_any_amount_of_data():
    drawing = run(1, 256)
    drawing["speed"]["steps"], drawing["data"]["windows"]["train"] = 4 * 16, 1_000_000
    assert fit_costs([drawing]) == fit_costs([run(1, 256)])


def test_runs_that_would_mislead_are_left_out():
    honest = [run(1, 256), run(2, 256)]
    crowded, networked = run(16, 256, per_window=1.0), run(4, 256, handling=0.5, hosts=4)
    costs = fit_costs([*honest, crowded, networked])
    assert (costs.per_window, costs.handling) == pytest.approx((1e-4, 0.001))
    assert fit_costs([crowded]) is None
    beside_others = run(1, 256)
    beside_others["ranks"][0]["seconds_without_core"] = 5.0
    assert fit_costs([beside_others]) is None
    assert fit_costs([run(1, 256) | {"speed": {}}]) is None  # a solver has no gradient


def test_noise_gives_no_negative_cost():
    for slow in (run(1, 256, per_window=1e-3), run(1, 64, fixed=1.0)):
        costs = fit_costs([slow, run(1, 128)])
        assert min(costs.fixed, costs.per_window) == 0 < max(costs.fixed, costs.per_window)
        assert costs.misfit > 0.2


@given(st.floats(1e6, 1e12), st.floats(0, 1e-2), st.integers(1, 100_000))
def test_no_projection_beats_perfect_scaling(bandwidth, latency, batch):
    costs, network = Costs(0.001, 1e-4, 0.0, GRADIENT, True, 2), Network(bandwidth, latency)
    alone = costs.step(1, batch, network).windows_per_second
    for ranks in RANK_COUNTS:
        assert (
            0 < costs.step(ranks, batch, network).windows_per_second <= alone * min(ranks, batch) * (1 + 1e-9)
        )


@pytest.mark.parametrize(
    ("text", "bits", "seconds"),
    [
        ("100Gbit,10us", 100e9, 10e-6),
        ("25 Gbps, 1.5 µs", 25e9, 1.5e-6),
        ("1.25GB/s,0.1ms", 10e9, 1e-4),
        ("200Gb/s,600ns", 200e9, 6e-7),
        ("400mbit", 400e6, 10e-6),
    ],
)
def test_networks_as_people_write_them(text, bits, seconds):
    network = Network.parse(text)
    assert math.isclose(network.bits_per_second, bits)
    assert math.isclose(network.latency_seconds, seconds)


@pytest.mark.parametrize("text", ["100", "100G", "10gb/sec", "0Gbit", "1,5Gbit", "10Gbit,5", "-1Gbit"])
def test_a_network_without_clear_units_is_refused(text):
    with pytest.raises(InputError, match="such as 100Gbit,10us"):
        Network.parse(text)
