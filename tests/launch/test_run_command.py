"""`instep run`, `instep doctor` and the progress display, as a user meets them."""

import json
import os
import pty
import signal
import socket
import subprocess
import sys
import termios
from contextlib import suppress

import psutil
import pytest

from tests.launch.processes import FAULTY, INSTEP, ROOT, Job, eventually

pytestmark = pytest.mark.slow

PLAIN_TORCH = """
import os, sys, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
def step():
    dist.all_reduce(torch.ones(1))
    time.sleep(0.05)
step()
print("pid", dist.get_rank(), os.getpid())
while not os.path.exists("again"):
    step()
step()
print("still well")
while True:
    step()
"""
SAVING = """
import instep, time
world = instep.init()
with world.handling_stop():
    print("ready")
    while not any(world.gather_values(world.stop_requested)):
        time.sleep(0.02)
    time.sleep(0.3)
    print("saved")
raise KeyboardInterrupt("stopped after saving.")
"""


def run(folder, *words, script=None):
    if script:
        (folder / "train.py").write_text(script)
        words = (*words, "--", sys.executable, "train.py")
    return Job([*INSTEP, "run", "--out", "out", *words], folder)


def test_any_command_gets_its_place_and_a_log(tmp_path):
    line = "echo $RANK/$WORLD_SIZE $LOCAL_RANK $OMP_NUM_THREADS $COLOUR; echo noise $RANK >&2"
    job = run(
        tmp_path, "-np", 2, "-H", "localhost:2", "--threads", 3, "-x", "COLOUR=a=b", "sh", "-c", line
    ).finish()
    assert sorted(job.stdout.splitlines()) == ["0/2 0 3 a=b", "[1] 1/2 1 3 a=b"] and job.stderr == "noise 0\n"
    assert sorted((tmp_path / "out/logs/rank-1.log").read_text().splitlines()) == ["1/2 1 3 a=b", "noise 1"]
    assert "already holds a run" in run(tmp_path, "true").finish(2).stderr


@pytest.mark.parametrize(
    ("words", "message"),
    [([], "no command"), (["train.py"], "python train.py"), (["-n", 0, "true"], "number of ranks")],
)
def test_bad_usage_makes_no_folder(tmp_path, words, message):
    assert message in run(tmp_path, *words).finish(2).stderr
    assert not (tmp_path / "out").exists()


def test_a_script_behind_a_wrapper_fails_with_one_short_message(tmp_path):
    job = run(tmp_path, "-n", 2, "sh", "-c", '"$@"; exit $?', "sh", *FAULTY, "raise").finish(3)
    assert (
        job.stderr.startswith("instep: rank 1")
        and "raised ValueError" in job.stderr
        and "in go_wrong" in job.stderr
    )
    assert len(job.stderr.splitlines()) == 3


def test_plain_torch_distributed(tmp_path):
    job = run(tmp_path, "-n", 2, script=PLAIN_TORCH)
    try:
        job.await_output("pid", 2)
        listening = [c.laddr for p in job.members() for c in p.net_connections() if c.status == "LISTEN"]
        assert len(listening) >= 3 and {address.ip for address in listening} == {"127.0.0.1"}
        for address in listening:  # Such as a browser that was given the wrong port.
            with socket.create_connection(address) as stray:
                stray.sendall(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n")
        (tmp_path / "again").touch()
        job.await_output("still well", 2)
        job.process.send_signal(signal.SIGUSR1)
        job.await_output("Stack of rank 1")
        assert job.stderr.count("train.py") >= 2
        os.kill(int(job.stdout.split("pid 1 ")[1].split()[0]), signal.SIGKILL)
        job.finish(3)
    finally:
        job.kill()
    failure = json.loads((tmp_path / "out/failure.json").read_text())
    assert (failure["kind"], failure["ranks"]) == ("killed", [1])
    assert not set(listening) & {c.laddr for c in psutil.net_connections() if c.status == "LISTEN"}


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_ranks_get_time_to_save_when_the_job_is_stopped(tmp_path, number):
    job = run(tmp_path, "-n", 2, "--show", "all", script=SAVING)
    job.await_output("ready", 2)
    job.process.send_signal(number)
    assert job.finish(130).stdout.count("saved") == 2
    assert (
        job.stderr.endswith("instep: stopped after saving.\n")
        and not (tmp_path / "out/failure.json").exists()
    )


@pytest.mark.parametrize("victim", ["launcher", "host agent"])
def test_nothing_is_left_when_the_launcher_itself_is_killed(tmp_path, victim):
    job = run(tmp_path, "-n", 2, "sh", "-c", "echo ready $INSTEP_STATUS_FOLDER; sleep 600 & sleep 600")
    job.await_output("ready", 2)
    launcher = psutil.Process(job.process.pid)
    (launcher if victim == "launcher" else launcher.children()[0]).kill()
    job.finish(-signal.SIGKILL if victim == "launcher" else 3)
    assert eventually(lambda: not os.access(job.stdout.split()[-1], os.F_OK))


def test_a_killed_launcher_leaves_no_agent_in_a_long_import(tmp_path):
    (tmp_path / "slow.py").write_text(
        "import os, pathlib, time\npathlib.Path('pid').write_text(str(os.getpid()))\n"
        "for _ in range(6000): time.sleep(0.1)"
    )
    line = f"import sys; sys.path.append({str(tmp_path)!r}); from instep._ranks.launch import Ranks\n"
    line += "with Ranks(2, preload=['slow']) as ranks: ranks.run(int, folder='out')"
    job, written = Job([sys.executable, "-c", line], tmp_path), tmp_path / "pid"
    assert eventually(lambda: written.exists() and written.read_text())
    agent = psutil.Process(int(written.read_text()))
    job.process.kill()
    assert eventually(lambda: not agent.is_running() or agent.status() == psutil.STATUS_ZOMBIE)
    job.finish(-signal.SIGKILL)


def test_the_sites_own_start_up_hook_still_runs(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("COLOUR = 'red'")
    line = "import os, sitecustomize; print(sitecustomize.COLOUR, os.environ['PYTHONPATH'])"
    job = Job([*INSTEP, "run", sys.executable, "-c", line], tmp_path, PYTHONPATH=str(tmp_path)).finish()
    assert job.stdout == f"red {tmp_path}\n"


def test_the_example_is_profiled_and_its_straggler_named(tmp_path):
    example = ROOT / "examples/least_squares.py"
    job = run(tmp_path, "-n", 2, "--profile", "--", sys.executable, example, "--slow-rank", 1).finish()
    assert "slope 2.00, intercept -1.00" in job.stdout
    assert "Rank 1" in job.stderr and "read" in job.stderr
    events = json.loads((tmp_path / "out/trace.json").read_text())["traceEvents"]
    waited = [sum(e["dur"] for e in events if (e["name"], e["pid"]) == ("wait", rank)) for rank in (0, 1)]
    assert waited[0] > max(waited[1], 500_000)


def test_doctor(instep_command):
    report = json.loads(instep_command("doctor", "--json").stdout)
    checks = {check["name"]: check["status"] for check in report["checks"]}
    assert report["ok"] and checks["reduction"] == checks["cores"] == checks["torchrun"] == "ok"


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_is_a_bar_on_a_terminal_and_plain_lines_elsewhere(terminal):
    script = """
import logging, time
from instep._cli import display
from instep._ranks.world import progress
display._SECONDS_BETWEEN_LINES = 0
with display.showing_logs():
    progress(1, 4, "epoch 1")
    logging.getLogger("instep").info("a note")
    time.sleep(0.11)
    progress(2, 4, "epoch 2")
    progress(4, 4)
"""
    reader, writer = pty.openpty() if terminal else os.pipe()
    if terminal:
        termios.tcsetwinsize(writer, (24, 80))
    subprocess.run([sys.executable, "-c", script], stderr=writer, check=True)
    os.close(writer)
    shown = ""
    with suppress(OSError):
        while chunk := os.read(reader, 4096):
            shown += chunk.decode()
    os.close(reader)
    if terminal:
        assert "\repoch 2  50%|" in shown and shown.count("\n") == 1
    else:
        assert shown == "epoch 1 (25%)\na note\nepoch 2 (50%)\n"
