import pytest
from hypothesis import given
from hypothesis import strategies as st

from instep._report import diagnose, diagnose_ranks
from tests.report.made_up import account, result

USUAL = {"startup": 2.0, "read": 0.5, "compute": 10.0, "loading": 1.0}


def words(diagnosis):
    return " ".join(diagnosis["sentences"])


@given(st.integers(2, 64), st.data(), st.sampled_from(list(USUAL)), st.floats(4, 1000))
def test_a_delay_is_pinned_on_its_rank_and_phase(size, data, phase, delay):
    late = data.draw(st.integers(0, size - 1))
    accounts = [account(rank, **USUAL, wait=delay) for rank in range(size)]
    accounts[late] = account(late, **USUAL | {phase: USUAL[phase] + delay}, wait=0.0)
    diagnosis = diagnose_ranks(accounts)
    assert diagnosis["straggler"] == {"rank": late, "phase": phase}
    assert diagnosis["bottleneck"] in (phase, "compute")
    assert f"Rank {late} (node0) is a straggler" in words(diagnosis)


@given(st.lists(st.floats(9.5, 10.5), min_size=1, max_size=64))
def test_jitter_is_not_a_straggler(computes):
    accounts = [account(rank, compute=seconds, wait=11 - seconds) for rank, seconds in enumerate(computes)]
    diagnosis = diagnose_ranks(accounts)
    assert (diagnosis["bottleneck"], diagnosis["straggler"]) == ("compute", None)


def test_a_rank_that_nobody_waited_for_is_not_a_straggler():
    accounts = [account(0, read=5.0, compute=5.0), account(1, read=0.0, compute=10.0)]
    assert diagnose_ranks(accounts)["straggler"] is None


def test_a_long_start_does_not_hide_a_slow_rank():
    accounts = [
        account(0, startup=100.0, compute=1.0, wait=2.0),
        account(1, startup=100.0, compute=3.0, wait=0),
    ]
    assert diagnose_ranks(accounts)["straggler"] == {"rank": 1, "phase": "compute"}


@pytest.mark.parametrize(
    ("prompt", "slow"),
    [
        ({"startup": 6.0}, {"startup": 2.0, "wait": 4.0}),  # rank 0 imports slowly
        ({"startup": 2.0}, {"startup": 6.0, "wait": 0.0}),  # rank 1 was launched early, by hand
    ],
)
def test_an_uneven_start_does_not_hide_slow_reading(prompt, slow):
    accounts = [account(0, read=0.0, wait=5.0, **prompt), account(1, read=5.0, **slow)]
    diagnosis = diagnose_ranks(accounts)
    assert diagnosis["straggler"] == {"rank": 1, "phase": "read"}
    assert "waiting for 5" in words(diagnosis)


def test_rates_bytes_memory_and_energy():
    document = result(ranks=3)
    document["speed"]["windows_per_second"] = 6000.0  # 2,000 a rank, of 8 MFLOP each
    for rank, joules in zip(document["ranks"], (400.0, 400.0, 570.0), strict=True):
        rank["joules"] = joules  # in 13.7 s
    text = words(diagnose(document))
    assert "16 GFLOP/s a rank, 25% of the 64 GFLOP/s" in text
    assert "moved 50 MB" in text
    assert "300 MB, on rank 2" in text
    assert "1.37 kJ, or 100 W" in text
    assert "energy" not in words(diagnose(result()))


@pytest.mark.parametrize(
    ("seconds", "config", "advice"),
    [
        ({"communicate": 30.0}, {}, "`batch_size` or use fewer ranks"),
        ({"checkpoint": 30.0}, {}, "`checkpoint_every`"),
        ({"startup": 30.0}, {}, "paid once. After it comes compute: raise `batch_size`"),
        ({}, {"engine": "reference"}, "engine='fast'"),
        ({}, {"precision": "fp64"}, "precision='fp32'"),
    ],
)
def test_the_advice_follows_the_bottleneck(seconds, config, advice):
    document = result()
    document["config"] |= config
    document["ranks"] = [account(rank, **seconds) for rank in range(2)]
    assert advice in diagnose(document)["sentences"][-1]


def test_a_busy_machine_is_not_blamed_on_the_job():
    document = result()
    assert "crowded" not in words(diagnose(document))
    document["ranks"] = [account(rank) | {"seconds_without_core": 4.0 + rank} for rank in range(2)]
    text = words(diagnose(document))
    assert "a rank spent 4.5 s ready to run" in text
    assert "stop other programs" in text
    assert "`batch_size`" not in text


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("own", [{"seconds_without_core": 9.0}, {"seconds": {"communicate": 30.0}}])
def test_one_rank_is_never_told_to_use_fewer(own, threads):
    advice = diagnose(result() | {"ranks": [account(0) | own | {"threads": threads}]})["sentences"][-1]
    assert "fewer ranks" not in advice
    assert ("`threads`" in advice) == (threads > 1 and "seconds" not in own)


@pytest.mark.parametrize(
    "document", [{}, {"ranks": [], "speed": None}, {"ranks": [{"rank": 0, "seconds": {}}]}]
)
def test_nothing_measured_gives_no_diagnosis(document):
    assert diagnose(document) == {"bottleneck": None, "straggler": None, "sentences": []}
