import json
import threading
import time
from types import SimpleNamespace

import pytest

from instep._ranks.accounting import clock, trace
from instep._ranks.accounting.meters import EnergyMeter
from instep._ranks.world import join, membership


@pytest.fixture
def spend(monkeypatch):
    """Time passes only when the test says so."""
    now = [time.perf_counter()]
    monkeypatch.setattr(clock, "perf_counter", lambda: now[0])
    monkeypatch.setattr(membership, "time", SimpleNamespace(perf_counter=lambda: now[0]))
    return lambda seconds: now.append(now.pop() + seconds)


def booked(world):
    account = world.account()
    assert sum(account["seconds"].values()) == pytest.approx(account["wall_seconds"])
    return {name: round(seconds) for name, seconds in account["seconds"].items() if round(seconds)}


def test_each_second_goes_to_the_innermost_phase(spend):
    with join() as world:
        spend(10)
        with world.phase("compute"):
            spend(20)
            with pytest.raises(KeyError), world.phase("mine"):
                spend(40)
                raise KeyError
            spend(80)
        spend(160)
        assert booked(world) == {"startup": 10, "compute": 100, "mine": 40, "other": 160}
        assert world.account()["utilization"] == pytest.approx(100 / 310, rel=0.01)


def test_a_script_with_no_phases_is_not_all_start_up(spend):
    with join() as world:
        spend(50)
        assert booked(world) == {"other": 50}


def test_another_thread_is_traced_but_not_counted_twice(spend, tmp_path):
    def read():
        with world.phase("read"):
            spend(30)

    with join() as world:
        world.start_trace(tmp_path)
        with world.phase("compute"):
            thread = threading.Thread(target=read)
            thread.start()
            thread.join()
        assert booked(world) == {"compute": 30}
    lanes = {e["name"]: e["tid"] for e in json.loads((tmp_path / "rank-0.json").read_text())["traceEvents"]}
    assert lanes["read"] != lanes["compute"] == 0


def test_a_long_trace_keeps_its_beginning_and_its_end(tmp_path):
    timeline = trace.Trace(tmp_path / "rank-0.json", 0, "host", 0.0, keep=10)
    for step in range(1000):
        timeline.add(str(step), step, step + 1)
    timeline.write({})
    written = json.loads((tmp_path / "rank-0.json").read_text())
    assert [int(e["name"]) for e in written["traceEvents"] if e.get("cat") == "phase"] == [
        *range(10),
        *range(990, 1000),
    ]
    assert written["dropped_spans"] == 980


def test_operators_are_counted_and_lie_inside_their_phase(tmp_path):
    import torch

    with join() as world:
        world.start_trace(tmp_path)
        matrix = torch.ones(200, 200)
        with world.profile_operators(), world.phase("compute"):
            time.sleep(0.1)
            for _ in range(7):
                matrix @ matrix
            time.sleep(0.1)
    written = json.loads((tmp_path / "rank-0.json").read_text())
    operators = {operator["name"]: operator for operator in written["operators"]}
    assert operators["aten::mm"]["calls"] == 7
    (phase,) = (event for event in written["traceEvents"] if event["name"] == "compute")
    calls = [event for event in written["traceEvents"] if event["name"] == "aten::matmul"]
    assert all(phase["ts"] < call["ts"] < phase["ts"] + phase["dur"] for call in calls)
    own_seconds = sum(operator["seconds"] for operator in operators.values())
    assert own_seconds == pytest.approx(sum(call["dur"] for call in calls) / 1e6, abs=1e-4)


def test_energy_adds_packages_and_survives_a_wrap(tmp_path):
    def write(zone, name, microjoules):
        (tmp_path / zone).mkdir(exist_ok=True)
        for file, value in {"name": name, "energy_uj": microjoules, "max_energy_range_uj": 10**8}.items():
            (tmp_path / zone / file).write_text(f"{value}\n")

    assert EnergyMeter(tmp_path).joules() is None
    zones = {"intel-rapl:0": "package-0", "intel-rapl:1": "package-1", "intel-rapl:0:0": "core"}
    for zone, name in zones.items():
        write(zone, name, 99 * 10**6)
    meter = EnergyMeter(tmp_path)
    for zone, name in zones.items():
        write(zone, name, 2 * 10**6)
    assert meter.joules() == 6


def test_phases_become_nested_nvtx_ranges():
    ranges = []
    with join() as world:
        world._clock.nvtx = SimpleNamespace(range_push=ranges.append, range_pop=lambda: ranges.append("end"))
        with world.phase("evaluate"), world.phase("read"):
            pass
    assert ranges == ["evaluate", "read", "end", "end"]
