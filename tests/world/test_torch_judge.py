"""The judge of torch.distributed, with the real log and reader, and a clock that the test turns."""

import random
import sys

import pytest

from instep._ranks.watchdog.judge import Judge
from instep._ranks.watchdog.status import Status
from instep._ranks.watchdog.torch_distributed.in_rank import call_log
from instep._ranks.watchdog.torch_distributed.in_rank.frames import is_working
from instep._ranks.watchdog.torch_distributed.judge import TorchJudge
from instep._ranks.watchdog.torch_distributed.reader import Reader


class Job:
    def __init__(self, folder, size):
        self.logs = [call_log.CallLog(str(folder), rank) for rank in range(size)]
        self.readers = [Reader(folder, rank) for rank in range(size)]
        self.judge, self.now = Judge(10), 0
        self.torch_judge = TorchJudge(self.judge)
        for log in self.logs:
            log.fields[call_log.PID] = 2**22 + 1  # No such process, so nothing of this one counts as work.

    def call(self, rank, name, ranks, data="", label="0 gloo"):
        log = self.logs[rank]
        channel = log.channel(label, ranks)
        log.describe(log.count(channel), call_log.entry(channel, name, f"job.py:{rank}", data=data))

    def wait(self, seconds, working=()):
        for _ in range(seconds):
            statuses, self.now = [], self.now + 1
            for rank, (log, reader) in enumerate(zip(self.logs, self.readers, strict=True)):
                log.fields[call_log.BEATS] += 1
                log.fields[call_log.ACTIVITY] += rank in working
                statuses.append(Status(rank, torch=reader.take()))
                self.torch_judge.ledger.note(rank, statuses[-1].torch)
            if verdict := self.torch_judge(statuses, self.judge(statuses, self.now)):
                return verdict
        return None


@pytest.mark.parametrize("seed", range(10))
def test_ranks_may_run_ahead_of_each_other_and_only_the_odd_call_is_named(tmp_path, seed):
    draw, job, groups = random.Random(seed), Job(tmp_path, 4), ([0, 1, 2, 3], [0, 1, 3], [1, 2])
    calls = [(draw.choice(groups), f" of float32[{draw.randrange(5)}]") for _ in range(700)]
    todo = [[call for call in calls if rank in call[0]] for rank in range(4)]
    while any(todo):
        for rank in draw.choices(range(4), k=300):
            if todo[rank]:
                job.call(rank, "all_reduce", *todo[rank].pop(0))
        assert job.wait(1) is None
    assert job.wait(30) is None
    odd = draw.choice(groups[1])
    for rank in groups[1]:
        job.call(rank, "barrier" if rank == odd else "broadcast", groups[1])
    verdict = job.wait(1)
    assert verdict.ranks == [odd] and "in the group of ranks 0, 1 and 3" in verdict.headline


def test_a_slow_rank_gets_one_notice_until_it_stops_working(tmp_path):
    job = Job(tmp_path, 2)
    for rank in (0, 1, 0):
        job.call(rank, "barrier", [0, 1])
    assert job.wait(100, working=[1]) is None and len(job.judge.notices) == 1
    assert job.wait(9) is None
    assert job.wait(3).ranks == [1]


def test_a_rank_that_works_on_after_an_asynchronous_call_is_not_waiting(tmp_path):
    job = Job(tmp_path, 2)
    for rank in (0, 1, 0):
        job.call(rank, "all_reduce", [0, 1])
    assert job.wait(100, working=[0]) is None


def test_the_store_has_time_to_start(tmp_path):
    job = Job(tmp_path, 2)
    for rank, log in enumerate(job.logs):
        job.call(rank, "init_process_group", [0, 1], label="init_process_group")
        log.fields[call_log.INSIDE] = 1
    assert job.wait(60) is None
    assert job.wait(100).cause == "network"


def test_a_loop_over_work_is_progress_and_polling_is_not():
    def sample(share):
        return is_working(sys._getframe(), share)

    for _ in range(1):
        assert sample(0.001) and not sample(0)
        rounds = [1]
        while rounds:
            assert not sample(0.001) and sample(0.9)
            rounds.pop()
