"""The watchdog's judgement of named operations, in the states that real ranks are hard to hold in."""

import _thread
import queue

import pytest

from instep._ranks.watchdog.judge import Judge
from instep._ranks.watchdog.status import Status


def waiting(name, members=(0, 1, 2), **wait):
    wait = {"name": name, "what": "barrier", "serial": 0, "running": False, "blocking": True} | wait
    return {str(members): {"ranks": members, "issued": [name], "issues_all": name == "join()", "wait": wait}}


def first_verdict(*reports, silent=(), working=()):
    """The verdict, and the second at which it came, with a stall timeout of 60."""
    judge = Judge(60)
    for now in range(100):
        ranks = [
            Status(
                r, joined=True, heartbeat=now * (r not in silent), progress=now * (r in working), named=named
            )
            for r, named in enumerate(reports)
        ]
        if verdict := judge(ranks, now):
            return verdict.cause, verdict.ranks, now
    return None


def test_a_cycle_through_several_process_sets_is_a_mismatch():
    cycle = waiting("a", (0, 1)), waiting("b", (1, 2)), waiting("c", (0, 2))
    assert first_verdict(*cycle) == ("mismatch", [0, 1, 2], 4)


def test_a_chain_of_waits_is_the_fault_of_the_rank_at_its_end():
    chain = waiting("a", (0, 1)), waiting("b", (1, 2)), None
    assert first_verdict(*chain) == ("busy", [2], 61)
    assert first_verdict(*chain, working=[2]) is None


def test_another_thread_gets_the_whole_timeout_to_issue_what_is_missing():
    assert first_verdict(waiting("a"), waiting("a"), waiting("b", blocking=False)) == ("mismatch", [2], 61)


def test_a_root_may_move_on_while_a_long_broadcast_reaches_the_others():
    receiving = waiting("weights", running=True)
    assert first_verdict(waiting("next"), receiving, receiving, working=[1, 2]) is None


def test_the_last_report_of_a_frozen_rank_is_not_believed():
    assert first_verdict(waiting("a"), waiting("old"), waiting("a"), silent=[1]) == ("frozen", [1], 61)


def test_a_rank_that_has_joined_holds_nobody_up():
    assert first_verdict(waiting("join()"), waiting("a"), None) == ("busy", [2], 61)


@pytest.mark.parametrize("in_backward", [True, False])
def test_a_thread_that_runs_gradient_hooks_as_on_a_gpu_is_not_a_second_caller(in_backward):
    import torch

    from instep.compat.horovod._channel import _runs_beside_main_thread

    answers, weight = queue.Queue(), torch.ones(1, requires_grad=True)

    def ask(*_):
        answers.put(_runs_beside_main_thread())

    weight.register_hook(ask)
    _thread.start_new_thread(weight.sum().backward if in_backward else ask, ())  # As C++ starts one.
    assert answers.get(timeout=60) is not in_backward
