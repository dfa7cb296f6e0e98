"""Jobs that go on without the ranks and hosts that they lose."""

import json
import os
import signal
import time
from pathlib import Path

import pytest

import instep
from instep._ranks.launch import Ranks

# Every host is this machine, but "down" cannot be reached.
SHELL = """sh -c '[ $0 = down ] && echo no route >&2 && exit 255; HOST=$0 exec "$@"' {host}"""


def lose(plan):
    """`plan` has a rank and its fate for each start. Returns what the last start was given."""
    rank, size, start = (int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "INSTEP_RESTART_COUNT"))
    state = Path(os.environ["INSTEP_STATE_FOLDER"])
    if start == len(plan):
        return rank, size, os.environ.get("HOST"), sorted(path.name for path in state.iterdir()), state
    victim, fate = plan[start]
    if rank == victim:
        (state / f"start-{start}").touch()
        if fate == "raise":
            raise OSError("the device is broken")
        if fate == "input":
            raise instep.InputError("No such column.")
        os.kill(os.getppid() if fate == "host" else os.getpid(), signal.SIGKILL)
    time.sleep(600)


def test_restarts_come_first_and_then_ranks_are_left_out(tmp_path, caplog):
    with Ranks(4, preload=[__name__], max_restarts=1, min_ranks=2) as ranks:
        results = ranks.run(lose, [(1, "kill"), (0, "kill"), (2, "raise")], folder=tmp_path)
        state = results[0][-1]
        assert results == [(rank, 2, None, ["start-0", "start-1", "start-2"], state) for rank in (0, 1)]
        assert state.stat().st_mode & 0o077 == 0
        assert ranks.run(lose, [], folder=tmp_path)[0][3] == []
    assert "Going on with 3 of 4 ranks" in caplog.text and not state.exists()
    failures = [json.loads((tmp_path / f"logs/failure-{n}.json").read_text()) for n in (1, 2, 3)]
    assert [failure["ranks"] for failure in failures] == [[1], [0], [2]]
    assert not (tmp_path / "failure.json").exists()


def test_too_few_ranks_end_the_job_and_so_does_bad_input(tmp_path, caplog):
    with Ranks(3, preload=[__name__], min_ranks=2) as ranks:
        with pytest.raises(instep.InputError, match="No such column"):
            ranks.run(lose, [(1, "input")], folder=tmp_path)
        assert ranks.size == 3
        with pytest.raises(instep.RankError, match=r"rank 0 .* SIGKILL"):
            ranks.run(lose, [(2, "kill"), (0, "kill")], folder=tmp_path)
    assert "needs at least 2 ranks, and 1 remain" in caplog.text and (tmp_path / "failure.json").exists()


def test_a_lost_host_takes_all_its_ranks_even_rank_0(tmp_path, caplog):
    options = {"hosts": "down:1,a:2,b:2", "remote_shell": SHELL, "preload": [__name__], "min_ranks": 1}
    loopback = {"GLOO_SOCKET_IFNAME": "lo", "TMPDIR": str(tmp_path)}
    with pytest.MonkeyPatch.context() as patch:
        for name, value in loopback.items():
            patch.setenv(name, value)
        with Ranks(None, **options) as ranks:
            results = ranks.run(lose, [(3, "kill"), (0, "host")], folder=tmp_path)
    assert [result[:4] for result in results] == [(0, 1, "b", ["start-0"])]
    assert "No rank can be started on down: no route" in caplog.text


@pytest.mark.parametrize("least", [0, 4, 1.5])
def test_min_ranks_is_within_the_ranks(least):
    with pytest.raises(instep.InputError, match="from 1 to the number of ranks, 3"):
        Ranks(3, min_ranks=least)
