"""A command's user reads flags, and a Python caller keywords."""

import ast
import os
import re
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest

import instep
from instep._base.spelling import as_flags, command, flag, setting
from instep._cli.main import build_parser, main
from instep._ranks.launch import Ranks

PACKAGE = Path(instep.__file__).parent
# The command line, the two jobs that are only commands, and the peers' own flags.
SPEAK_IN_FLAGS = ("_cli", "_sweep", "_storage", "compat")
LOW = [path for path in PACKAGE.rglob("*.py") if path.relative_to(PACKAGE).parts[0] not in SPEAK_IN_FLAGS]
OTHER_PROGRAMS = r"(srun|mpi4py|hf download \S+) --\S+|--job-name="


def test_no_low_layer_names_a_flag():
    named = [
        f"{path.relative_to(PACKAGE)}:{number}"
        for path in LOW
        for number, line in enumerate(path.read_text().splitlines(), 1)
        if re.search(r"--[a-z{]|spelling import.*\bflag\b", re.sub(OTHER_PROGRAMS, "", line))
    ]
    assert len(LOW) > 200 and named == []


def test_every_setting_that_a_message_names_has_its_flag():
    def flags(parser):
        for action in parser._actions:
            yield from action.option_strings
            for subparser in action.choices.values() if isinstance(action.choices, dict) else ():
                yield from flags(subparser)

    named = {
        flag(node.args[0].value)
        for path in LOW
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Call) and getattr(node.func, "id", "") == "setting"
        if isinstance(node.args[0], ast.Constant)
    }
    assert len(named) > 40 and named - set(flags(build_parser())) == set()


def test_a_users_words_stay_as_they_are(tmp_path, capsys):
    path = tmp_path / "time_column.csv"
    path.write_text("max_gap,`sheet`,--decimal\n1,2,3\n4,5,6\n")
    assert main(["inspect", str(path), "--time-column", "x"]) == 2
    with pytest.raises(instep.InputError) as caught:
        instep.train(path, time_column="x", out=tmp_path / "run")
    in_python = str(caught.value)
    assert "time_column.csv" in in_python and "max_gap, `sheet`, --decimal" in in_python
    assert capsys.readouterr().err == f"instep: {in_python.replace('`time_column`', '--time-column')}\n"
    assert "--time-column" not in in_python and "`time_column`" in in_python


def test_a_command_to_copy_is_the_readers_own():
    given = {"out": Path("my run"), "resume": True, "max_restarts": 2}
    assert command("train", **given) == "instep.train(out='my run', resume=True, max_restarts=2)"
    with as_flags():
        assert command("train", **given) == "instep train --out 'my run' --resume --max-restarts 2"


def test_ranks_spell_as_the_process_that_started_them(tmp_path):
    for spelling, expected in [(as_flags(), "--max-gap 3"), (nullcontext(), "`max_gap=3`")]:
        with spelling, Ranks(1, preload=()) as ranks:
            assert ranks.run(setting, "max_gap", 3, folder=tmp_path) == [expected]


STALLS = """
import time, instep
from instep._base.spelling import as_flags
with as_flags():
    world = instep.init(stall_timeout=1)
    time.sleep(30) if world.rank else world.barrier()
"""


@pytest.mark.slow
def test_so_does_the_watchdog_under_another_launcher(tmp_path):
    (tmp_path / "job.py").write_text(STALLS)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    done = subprocess.run(
        [*torchrun, "--nproc-per-node=2", "job.py"],
        cwd=tmp_path,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
    )
    assert "raise --stall-timeout" in done.stderr
