"""horovodrun's command lines, given to `instep run --horovod`."""

import json
import logging
import math
import re
import shlex
import sys
from pathlib import Path

import pytest

from instep import InputError
from instep._cli.main import build_parser, main
from instep._ranks.launch.hosts import SSH
from instep.compat.horovod._horovodrun import environment, translate


def translated(line):
    args = build_parser(["run"]).parse_args(["run", *shlex.split(line)])
    translate(args)
    return vars(args)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--gloo --num-proc 4", {"ranks": 4, "stall_timeout": None, "horovod": True}),
        ("-np 4 -H a:2,b:2", {"ranks": 4, "hosts": "a:2,b:2", "horovod": False}),
        ("-hostfile hosts --verbose", {"hostfile": Path("hosts"), "show": "all"}),
        ("-p 2222 -i 'my key'", {"remote_shell": f"{SSH} -p 2222 -i 'my key'"}),
        ("--start-timeout 300 --gloo-timeout-seconds 90", {"stall_timeout": 300}),
        ("--start-timeout 10", {"stall_timeout": 60}),
        ("--start-timeout 300 --stall-timeout 5", {"stall_timeout": 5}),
        ("--stall-check-warning-time-seconds 2 --stall-check-shutdown-time-seconds 9", {"stall_timeout": 9}),
        ("--no-stall-check", {"stall_timeout": math.inf}),
        ("-np 4 --min-np 2 --max-np 8", {"ranks": 4, "min_ranks": 2}),
        ("--timeline-filename t.json", {"profile": True}),
        ("--timeline-filename DYNAMIC", {"profile": False}),
        (
            "--network-interface a --network-interface b",
            {"env": ["GLOO_SOCKET_IFNAME=a,b", "NCCL_SOCKET_IFNAME=a,b"]},
        ),
        ("--mpi-args='--oversubscribe -x A=1' -x A=3 B=2", {"env": ["A=1", "B=2", "A=3"]}),
        (
            "-np 2 --max-np 4 --slots-per-host 2 --host-discovery-script 'echo a:3; echo b'",
            {"hosts": ["a:3", "b:2"], "ranks": 4, "min_ranks": 2},
        ),
    ],
)
def test_flags_keep_their_meaning(flags, expected):
    args = translated(f"{flags} python train.py --verbose -p 1")
    assert {name: args[name] for name in expected} == expected
    assert args["command"] == ["python", "train.py", "--verbose", "-p", "1"]


def test_what_has_no_meaning_is_listed_once(tmp_path, caplog):
    (config := tmp_path / "config.yaml").write_text(
        "controller: gloo\nparams: {cycle_time_ms: 2}\ntimeline: {filename: t.json}\n"
        "stall_check: {enabled: true, shutdown_time_seconds: 7}\n"
    )
    with caplog.at_level(logging.INFO, "instep"):
        args = translated(
            "--autotune --no-torus-allreduce --autotune --blacklist-cooldown-range 1 2 "
            f"--config-file {config} --timeline-filename own.json python"
        )
    assert (args["stall_timeout"], args["timeline_filename"]) == (7, "own.json")
    assert [message.partition(": ")[2] for message in caplog.messages] == [
        "--autotune, --no-torus-allreduce, --blacklist-cooldown-range, params.cycle_time_ms."
    ]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("a: [", "cannot be read"),
        ("- 1", "not a Horovod config"),
        ("timeline: {filename: 3}", "a file's name"),
    ],
)
def test_a_bad_config_file_is_named(text, words, tmp_path):
    (tmp_path / "bad.yaml").write_text(text)
    with pytest.raises(InputError, match=f"bad.yaml .*{words}"):
        translated(f"--config-file {tmp_path}/bad.yaml python")


def test_a_discovery_script_that_fails_is_quoted():
    with pytest.raises(InputError, match=r"status 4\. no cluster"):
        translated("--host-discovery-script 'echo no cluster >&2; exit 4' python")


def test_every_host_gets_the_environment_but_for_what_describes_this_one(monkeypatch):
    monkeypatch.setenv("DATA_HOME", "/data")
    monkeypatch.setenv("SSH_TTY", "/dev/pts/0")
    assert {"DATA_HOME", "SSH_TTY"} & set(environment({})) == {"DATA_HOME"}


def test_each_rank_has_horovods_variables_and_files(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    line = "echo $HOROVOD_RANK $HOROVOD_SIZE $HOROVOD_LOCAL_RANK $HOROVOD_LOCAL_SIZE; echo $WORD >&2"
    flags = ["--num-proc", "2", "--output-filename", "said", "-prefix-timestamp"]
    assert main(["run", *flags, "WORD=oh", "sh", "-c", line]) == 0
    for rank in range(2):
        for name, text in (("stdout", f"{rank} 2 {rank} 2"), ("stderr", "oh")):
            assert re.fullmatch(
                rf".*\d\d:\d\d:\d\d \d+ {text}\n", Path(f"said/rank.{rank}/{name}").read_text()
            )


@pytest.mark.slow
def test_an_uncaught_mismatch_gets_the_watchdogs_report_and_the_timeline_is_kept(instep_command, tmp_path):
    (tmp_path / "train.py").write_text(
        "import horovod.torch as hvd, torch\n"
        "hvd.init()\n"
        "hvd.allreduce(torch.ones(1), name='fine')\n"
        "hvd.stop_timeline()\n"
        "hvd.allreduce(torch.ones(1 + hvd.rank()), name='loss')\n"
    )
    flags = ["-np", 2, "--gloo", "-x", "HOROVOD_TIMELINE=timeline.json"]
    done = instep_command("run", *flags, sys.executable, "train.py", cwd=tmp_path, expect=3)
    assert (
        "instep: ranks entered different collectives.\n"
        '  rank 0: "loss", allreduce (Average) of float32[1]\n'
        '  rank 1: "loss", allreduce (Average) of float32[2]\n'
        "Rank 0 is at train.py:5 in <module>.\nRank 1 is at train.py:5 in <module>.\n"
    ) in done.stderr
    events = json.loads((tmp_path / "timeline.json").read_bytes())["traceEvents"]
    assert {"collective": "fine"} in [event.get("args") for event in events]
