"""The watchdog's reasoning, on made-up timelines that real processes cannot be made to follow exactly."""

import sys
import threading
import time
from dataclasses import replace
from traceback import extract_stack

import pytest
from hypothesis import given
from hypothesis import strategies as st

from instep._base.spelling import as_flags
from instep._base.workers import mapped, workers
from instep._ranks.watchdog.judge import Judge
from instep._ranks.watchdog.places import frames_in, place_in
from instep._ranks.watchdog.status import Status
from instep._ranks.watchdog.wording import name_ranks


def waiting(rank, name="gradients", number=5):
    return Status(
        rank, "node07", 4120 + rank, True, entered=number, left=number - 1, call=f"barrier\t{name}", step=212
    )


def working(rank, **fields):
    return replace(waiting(rank, "earlier", 4), left=4, **fields)


def error(kind, text, time):
    return {"type": kind, "text": text, "time": time, "traceback": "", "frames": []}


def watch(ranks_at, seconds=200, silent=()):
    """The first verdict, and when it came, with a stall timeout of 60 s."""
    judge = Judge(60)
    for now in range(seconds):
        if verdict := judge([replace(s, heartbeat=now * (s.rank not in silent)) for s in ranks_at(now)], now):
            return verdict, now
    return None, judge.notices


def test_the_message_for_a_stall():
    verdict, when = watch(lambda now: [waiting(0), working(1), waiting(2), waiting(3)])
    assert (verdict.kind, verdict.cause, verdict.ranks, when) == ("stall", "busy", [1], 61)
    assert verdict.headline == (
        'rank 1 (node07, pid 4121) has not reached "gradients", step 212, after 60 s. '
        "Ranks 0, 2 and 3 are waiting."
    )


@pytest.mark.parametrize("sign", ["progress", "mebibytes"])
def test_a_slow_rank_is_mentioned_once_and_spared(sign):
    verdict, notices = watch(lambda now: [waiting(0), working(1, **{sign: now // 50})])
    assert verdict is None
    assert len(notices) == 1 and "rank 1" in notices[0]


def test_only_the_idle_one_of_two_missing_ranks_is_blamed():
    verdict, _ = watch(lambda now: [waiting(0), working(1, progress=now), working(2)])
    assert verdict.ranks == [2]


def test_the_timeout_runs_from_the_last_progress():
    assert watch(lambda now: [waiting(0), working(1, progress=min(now, 100))])[1] == 161


def test_long_silent_work_is_no_fault_while_nobody_waits():
    verdict, notices = watch(lambda now: [working(0), working(1)], silent=[0, 1])
    assert verdict is None
    assert len(notices) == 1 and "no progress on ranks 0 and 1 for 60 s" in notices[0]
    assert watch(lambda now: [working(0), working(1, progress=now)]) == (None, [])


def test_a_job_that_is_suspended_whole_is_no_fault():
    assert watch(lambda now: [working(0, stopped=True), working(1, stopped=True)], silent=[0, 1])[0] is None


def test_a_rank_that_freezes_inside_the_collective():
    verdict, _ = watch(lambda now: [waiting(0), waiting(1), waiting(2)], silent=[2])
    assert (verdict.cause, verdict.ranks) == ("frozen", [2])


def test_nobody_is_blamed_for_the_network():
    verdict, _ = watch(lambda now: [waiting(0), waiting(1)])
    assert (verdict.cause, verdict.ranks) == ("network", [])


def test_a_reset_that_is_seen_first_is_still_a_consequence():
    reset = working(0, error=error("RuntimeError", "Connection reset by peer", 1.0))
    verdict, _ = watch(lambda now: [reset, working(1, ended=2.0, exit_code=-9) if now >= 2 else working(1)])
    assert (verdict.kind, verdict.ranks) == ("killed", [1])


def test_a_reset_with_no_cause_is_reported_in_the_end():
    reset = working(0, error=error("RuntimeError", "Connection reset by peer", 1.0))
    verdict, when = watch(lambda now: [reset, working(1)])
    assert (verdict.ranks, when) == ([0], 4)


def test_a_reset_of_the_users_own_connection_is_not_blamed_on_a_rank_that_has_finished():
    upload = working(0, error=error("ConnectionResetError", "[Errno 104] Connection reset by peer", 2.0))
    verdict, _ = watch(lambda now: [upload, working(1, ended=1.0, exit_code=0)])
    assert (verdict.cause, verdict.ranks) == ("raised", [0])


@given(st.permutations(range(4)))
def test_the_earliest_failure_wins(times):
    ranks = [working(r, error=error("ValueError", "", times[r] + 1)) for r in (0, 1)]
    ranks += [working(r, ended=times[r] + 1, exit_code=-9) for r in (2, 3)]
    assert watch(lambda now: ranks)[0].ranks == [times.index(0)]


def test_a_mismatch_waits_for_the_majority_and_outranks_the_abort_that_it_causes():
    aborted = replace(waiting(1), ended=1.0, exit_code=-6)
    verdict, _ = watch(lambda now: [waiting(0, "loss"), aborted, waiting(2) if now else working(2)])
    assert (verdict.kind, verdict.ranks, verdict.collective) == ("mismatch", [0], "gradients")


def test_a_rank_may_exit_once_it_has_left_the_last_collective():
    done = replace(waiting(1), left=5, ended=1.0, exit_code=0)
    assert watch(lambda now: [waiting(0), done], seconds=10)[0] is None


def test_names_of_ranks():
    assert name_ranks([1]) == "rank 1"
    assert name_ranks(set(range(1024)) - {7}) == "ranks 0-6 and 8-1023"
    assert name_ranks(range(0, 1024, 2)).endswith("16 and others (512 in all)")


def test_the_line_shown_is_the_users_own_in_the_main_thread():
    dump = """Thread 0x02 (most recent call first):
  File "/home/a/worker.py", line 1 in spin

Current thread 0x01 (most recent call first):
  File "/env/lib/python3.12/site-packages/torch/utils/data.py", line 9 in fetch
  File "/home/a/train.py", line 48 in load_batch
  File "/home/a/train.py", line 90 in <module>
"""
    assert place_in(frames_in(dump)) == "train.py:48 in load_batch"


def test_a_rank_that_waits_for_its_workers_is_shown_at_the_work():
    def work(_):
        stack = []
        while "result" not in [frame.name for frame in stack]:
            time.sleep(0.001)
            stack = extract_stack(sys._current_frames()[main])
        return [(frame.filename, frame.lineno, frame.name) for frame in stack]

    main = threading.get_ident()
    with workers(2):
        (frames,) = mapped(work, [0])
    assert place_in(frames).startswith("test_judge.py:")


def test_a_script_that_lacks_horovod_is_told_of_the_flag():
    lacking = working(0, error=error("ModuleNotFoundError", "No module named 'horovod'", 1.0))
    assert "instep.compat.horovod" in watch(lambda now: [lacking, working(1)])[0].advice
    with as_flags():
        assert "--horovod" in watch(lambda now: [lacking, working(1)])[0].advice
