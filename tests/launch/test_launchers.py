"""One contract over every launcher that a site may have, on one host and on two."""

import json
import os
import pty
import subprocess
import sys
import time
from functools import cache
from types import SimpleNamespace

import pytest

import instep
from tests.forecast.signals import SMALL, flags, waves
from tests.launch.cluster import ADDRESSES, need, two_hosts
from tests.launch.processes import BIN, FAULTY, INSTEP, ROOT, Job, eventually
from tests.world.test_store_gate import PING

pytestmark = pytest.mark.slow

# One write, since mpiexec passes on the ranks' pieces as they come.
CHECK = """
import os, sys
from tests.world.test_collectives import check_collectives
os.write(1, f"used {check_collectives(sys.argv[1])}\\n".encode())
"""
ENDLESS = """
import instep, itertools, time
world = instep.init()
instep.init(stall_timeout=3)
for step in itertools.count():
    world.barrier()
    time.sleep(0.05)
    if step == 20:
        print("ready", flush=True)
"""
LATE = """
import instep, json
from pathlib import Path
from tests.launch.processes import lag
world = instep.init()
world.start_trace("traces")
world.barrier(name="start")
before = world.account()["seconds"]
with world.phase("read"):
    lag(Path(), world.rank, world.size, late=1, seconds=1.0)
world.allreduce(1.0, name="sum")
world.barrier(name="end")
spent = {phase: seconds - before[phase] for phase, seconds in world.account()["seconds"].items()}
print(json.dumps([world.rank, world.local_size, world.host, spent]))
"""
# As tm_spawn does: words and no shell, no stdin, output to the job's own file, and another folder.
TMRSH = """#!/bin/sh
host=$1 log=$PWD/job.out; shift; cd /
exec {hosts}/$host env -i PYTHON_JOB_MARK=$PYTHON_JOB_MARK PYTHONPATH=$PYTHONPATH "$@" </dev/null >>$log 2>&1
"""
SIZE = "from instep._ranks.world import placement; print('size', placement().size)"
TWO_STORES = """
import instep, os, time, torch.distributed as dist
world = instep.init()
if "INSTEP_RANK" in os.environ:
    dist.init_process_group("gloo")
world.barrier()
print("ready", flush=True)
while not os.path.exists("go"):
    time.sleep(0.05)
print("sum", world.allreduce(1, name="new, so it is agreed through the store"))
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with two_hosts(tmp_path_factory.mktemp("net")) as hosts:
        hosts.slurm = cache(hosts.start_slurm)
        yield hosts


@pytest.fixture
def start(request, tmp_path):
    """Start a command on two ranks, the way that `launcher` names."""

    def prefix(launcher):
        if launcher == "mpich":
            need(str(BIN / "mpiexec"))
            return [BIN / "mpiexec", "-launcher", "fork", "-n", 2]
        if launcher == "openmpi":
            need("mpiexec.openmpi")
            options = ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", 2]
            return ["env", "MPI4PY_LIBMPI=libmpi.so.40", "mpiexec.openmpi", *options]
        if launcher == "torchrun":
            return [BIN / "torchrun", "--standalone", "--nproc-per-node", 2, "--no-python"]
        assert launcher in ("hosts", "srun", "srun on two nodes")
        cluster = request.getfixturevalue("cluster")
        if launcher == "hosts":
            return [*INSTEP, "run", "-H", "alpha,beta", "--remote-shell", cluster.remote_shell, "--"]
        return ["env", f"SLURM_CONF={cluster.slurm()}", "srun", "-n2", "-N1" if launcher == "srun" else "-N2"]

    def start(launcher, *command):
        # Other launchers listen on every interface, so they run where the only network is the test's own.
        inside = request.getfixturevalue("cluster").on("alpha")
        jobs.append(Job([*inside, *prefix(launcher), *command], tmp_path))
        return jobs[-1]

    jobs = []
    yield start
    for job in jobs:
        job.kill()


@pytest.mark.parametrize(
    ("launcher", "backend", "used"),
    [("mpich", "mpi", "mpi"), ("srun on two nodes", "auto", "gloo")],
)
def test_collectives(start, launcher, backend, used):
    assert start(launcher, sys.executable, "-c", CHECK, backend).finish().stdout.count(f"used {used}") == 2


@pytest.mark.parametrize(
    ("launcher", "fault", "backend", "words"),
    [
        ("torchrun", "SIGKILL", "auto", "was killed by"),
        ("mpich", "SIGKILL", "auto", "was killed by"),
        ("mpich", "raise", "auto", "raised ValueError: no such label"),
        ("mpich", "sleep", "mpi", 'has not reached "gradients"'),
        ("openmpi", "SIGSTOP", "auto", "stopped by SIGSTOP"),
        ("srun", "exit", "auto", 'exited while rank 0 waits in "gradients"'),
        ("srun on two nodes", "sleep", "auto", "(beta, pid"),
        ("hosts", "shape", "auto", "float64[400]"),
        ("hosts", "name", "auto", '"loss"'),
    ],
)
def test_the_watchdog_names_the_rank_once(start, launcher, fault, backend, words):
    job = start(launcher, *FAULTY, fault, 1, backend).finish(None)
    assert job.stderr.count("instep: rank") == 1, job.stderr
    message = job.stderr[job.stderr.index("instep: rank") :]
    assert words in message and "rank 1" in message[:400]
    assert "in go_wrong" in message or fault in ("SIGKILL", "exit")


def test_hosts_share_one_clock_and_tell_waiting_from_moving(start, tmp_path):
    lines = start("hosts", sys.executable, "-c", LATE).finish().stdout.replace("[1] ", "").splitlines()
    prompt, late = sorted(map(json.loads, lines))
    assert (prompt[:3], late[:3]) == ([0, 1, "alpha"], [1, 1, "beta"])
    assert prompt[3]["wait"] > max(0.7, prompt[3]["communicate"], late[3]["wait"])
    traces = [
        json.loads((tmp_path / f"traces/rank-{rank}.json").read_text())["traceEvents"] for rank in (0, 1)
    ]
    ends = [
        max(e["ts"] + e["dur"] for e in t if e.get("args", {}).get("collective") == "sum") for t in traces
    ]
    assert abs(ends[0] - ends[1]) < 0.5e6  # The hosts' own clocks are 1,000 s apart.


@pytest.fixture
def own_cluster(tmp_path_factory):
    """For a test whose harm Slurm's daemons on the shared hosts would remember."""
    with two_hosts(tmp_path_factory.mktemp("net")) as hosts:
        yield hosts


def test_a_cut_cable_ends_the_job_on_both_hosts(own_cluster, tmp_path):
    shared = {"WORLD_SIZE": "2", "MASTER_ADDR": "alpha", "MASTER_PORT": "29511"}
    jobs = [
        Job([*own_cluster.on(host), sys.executable, "-c", ENDLESS], tmp_path, RANK=str(rank), **shared)
        for rank, host in enumerate(["alpha", "beta"])
    ]
    try:
        for job in jobs:
            job.await_output("ready")
        own_cluster.run("beta", "ip", "link", "set", "cable", "down")
        assert all("network" in job.finish(3).stderr for job in jobs)
    finally:
        for job in jobs:
            job.kill()


@pytest.mark.parametrize("launcher", ["instep run", "by hand"])
def test_a_job_listens_on_one_interface_and_serves_only_its_own_processes(own_cluster, tmp_path, launcher):
    hosts, script = own_cluster, [sys.executable, "-c", TWO_STORES]
    if launcher == "instep run":
        run = [*INSTEP, "run", "-H", "alpha,beta", "--remote-shell", hosts.remote_shell]
        jobs = [Job([*hosts.on("alpha"), *run, *script], tmp_path)]
    else:
        shared = {"WORLD_SIZE": "2", "MASTER_ADDR": "alpha", "MASTER_PORT": "29511", "INSTEP_SECRET": "s"}
        jobs = [Job([*hosts.on("alpha"), *script], tmp_path, RANK="0", **shared)]

    def open_ports():
        sockets = [line.split()[3].rsplit(":", 1) for line in hosts.run("alpha", "ss", "-Hltn").splitlines()]
        assert {address for address, _ in sockets} <= {"127.0.0.1", ADDRESSES["alpha"]}
        return [port for address, port in sockets if address != "127.0.0.1"]

    try:
        (store,) = eventually(open_ports)[:1] if launcher == "by hand" else [None]
        if store:
            assert hosts.run("beta", sys.executable, "-c", PING, "alpha", store) == "False\n"
            jobs.append(Job([*hosts.on("beta"), *script], tmp_path, RANK="1", **shared))
        jobs[0].await_output("ready", 2 // len(jobs))
        assert open_ports()
        if not store:
            (rank,) = (p for p in jobs[0].members() if p.environ().get("RANK") == "0")
            store = rank.environ()["MASTER_PORT"]
            assert hosts.run("beta", sys.executable, "-c", PING, "alpha", store) == "False\n"
        (tmp_path / "go").touch()
        assert sum(job.finish().stdout.count("sum 2") for job in jobs) == 2
    finally:
        for job in jobs:
            job.kill()


def test_mpich_with_a_pmi_port_is_refused_until_it_has_a_size(cluster, tmp_path):
    need(str(BIN / "mpiexec"))
    command = [
        *cluster.on("alpha"),
        BIN / "mpiexec",
        "-launcher",
        "fork",
        "-pmi-port",
        "-n",
        2,
        sys.executable,
    ]
    command += ["-c", "import instep; print('sum', instep.init().allreduce(1))"]
    assert "Set WORLD_SIZE" in Job(command, tmp_path).finish(None).stderr
    assert Job(command, tmp_path, WORLD_SIZE="2").finish().stdout.count("2") == 2


def test_a_shell_from_srun_runs_alone_and_its_own_steps_do_not(cluster, tmp_path):
    (tmp_path / "size.py").write_text(SIZE)
    size = f"{sys.executable} {tmp_path}/size.py"
    ours, theirs = pty.openpty()
    command = [*cluster.on("alpha"), "env", f"SLURM_CONF={cluster.slurm()}", "srun", "--pty", "-N1", "-n3"]
    with subprocess.Popen([*command, "bash", "--norc"], stdin=theirs, stdout=theirs, cwd=tmp_path) as shell:
        os.write(ours, f"{size} > alone; srun --overlap -n2 {size} > step < /dev/null; exit\n".encode())
        try:
            shell.wait(90)
        finally:
            shell.kill()
            os.close(ours)
            os.close(theirs)
    assert [(tmp_path / name).read_text() for name in ("alone", "step")] == ["size 1\n", "size 2\n" * 2]


def test_ssh_carries_arguments_as_they_are(cluster, tmp_path):
    words = ["sh", "-c", 'echo "$(hostname) $RANK $1"', "sh", "a  'b'; $c"]
    command = [
        *cluster.on("alpha"),
        *INSTEP,
        "run",
        "-H",
        "beta:2",
        "--remote-shell",
        cluster.start_ssh(),
        *words,
    ]
    assert sorted(Job(command, tmp_path).finish().stdout.splitlines()) == [
        f"[1] beta 1 {words[-1]}",
        f"beta 0 {words[-1]}",
    ]


def test_a_host_that_cannot_be_reached_is_named(tmp_path):
    shell = "sh -c 'echo Permission denied >&2; exit 255'"
    job = Job(
        [*INSTEP, "run", "-H", "localhost,far", "--remote-shell", shell, "sleep", 600], tmp_path
    ).finish(2)
    assert "No rank can be started on far: Permission denied" in job.stderr


def test_a_rank_that_never_calls_init_is_named(start):
    script = "import instep, os, time; time.sleep(600 * int(os.environ['PMI_RANK']))"
    script += "; instep.init(stall_timeout=0.1)"
    assert 'rank 1 has not reached "init"' in start("mpich", sys.executable, "-c", script).finish(3).stderr


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    """The words after `instep train`, and the weights that they give on one rank."""
    folder = tmp_path_factory.mktemp("alone")
    waves().to_csv(folder / "waves.csv", index=False)
    settings = SMALL | {"model": "tests.forecast.nets:with_a_fault", "epochs": 2, "exact": True}
    instep.train(folder / "waves.csv", out=folder / "run", **settings)
    weights = (folder / "run/weights.safetensors").read_bytes()
    return SimpleNamespace(words=[str(folder / "waves.csv"), *flags(**settings)], weights=weights)


def check_run(folder, alone, hosts, backend="gloo"):
    result = json.loads((folder / "result.json").read_text())
    assert [rank["host"] for rank in result["ranks"]] == hosts and result["system"]["backend"] == backend
    assert (folder / "weights.safetensors").read_bytes() == alone.weights
    assert len(list(folder.glob("logs/rank-*.log"))) == len(hosts)


@pytest.mark.parametrize(
    ("launcher", "backend"), [("torchrun", "gloo"), ("mpich", "mpi"), ("openmpi", "mpi")]
)
def test_the_same_train_command_gives_the_same_bytes(start, alone, tmp_path, launcher, backend):
    job = start(launcher, *INSTEP, "train", *alone.words, "--backend", backend, "--out", "run").finish()
    check_run(tmp_path / "run", alone, ["alpha", "alpha"], backend)
    assert job.stderr.count("epoch 2/2") == 1


def test_the_slurm_job_script_saves_on_a_signal_and_goes_on_when_run_again(cluster, alone, tmp_path):
    inside = [*cluster.on("alpha"), "env", f"SLURM_CONF={cluster.slurm()}"]
    fault, script = tmp_path / "fault", ROOT / "examples/train.slurm"
    fault.write_text("1 5 wait")
    submit = ["sbatch", "--parsable", "--ntasks-per-node=1", "--cpus-per-task=1", script, *alone.words]
    job = Job([*inside, *submit], tmp_path, FAULT_FILE=str(fault))

    def printed():
        return "".join(path.read_text() for path in tmp_path.glob("slurm-*.out"))

    def slurm(*words):
        return subprocess.run([*inside, *words], check=True, capture_output=True, text=True).stdout

    try:
        assert job.process.wait() == 0, job.stderr
        number = job.stdout.strip()
        assert eventually(lambda: fault.read_text() == "reached" or "error" in printed()), printed()
        slurm("scancel", "--signal=TERM", number)
        assert eventually(fault.with_suffix(".stopping").exists), printed()
        time.sleep(0.5)  # For the signal to reach the other node too.
        fault.write_text("go")
        assert eventually(lambda: not slurm("squeue", "-h")), printed()
        assert not (tmp_path / "runs" / number / "failure.json").exists(), printed()
        assert printed().count("instep: ") <= 1 and list(tmp_path.glob("runs/*/checkpoint/step-*"))
        time.sleep(2)  # Slurm refuses to start a job in the second in which it ended it.
        slurm("scontrol", "requeue", number)
        slurm("scontrol", "update", f"JobId={number}", "StartTime=now")
        assert eventually(lambda: not slurm("squeue", "-h")) and "resuming at step" in printed(), printed()
    finally:
        job.kill()
    check_run(tmp_path / "runs" / number, alone, ["alpha", "beta"])


def test_the_pbs_job_script(cluster, alone, tmp_path):
    """Without PBS: the script gets the variables that it documents, and a stand-in for pbs_tmrsh."""
    (tmp_path / "nodes").write_text("alpha\nbeta\nbeta\n")
    (tmp_path / "pbs_tmrsh").write_text(TMRSH.format(hosts=cluster.folder))
    (tmp_path / "pbs_tmrsh").chmod(0o755)
    variables = {"PBS_NODEFILE": "nodes", "PBS_O_WORKDIR": str(tmp_path), "PBS_JOBID": "7.server"}
    variables |= {"PATH": f"{tmp_path}:{BIN}:{os.environ['PATH']}", "ARGS": " ".join(alone.words)}
    Job([*cluster.on("alpha"), "bash", ROOT / "examples/train.pbs"], tmp_path, **variables).finish()
    assert not list(tmp_path.glob(".instep-*"))
    check_run(tmp_path / "runs/7", alone, ["alpha", "beta", "beta"])


def test_a_disk_that_really_fills_leaves_a_run_that_resumes(cluster, alone, tmp_path):
    disk, fault = tmp_path / "disk", tmp_path / "fault"
    disk.mkdir()
    cluster.run("alpha", "mount", "-t", "tmpfs", "-o", "size=4m", "none", disk)
    fault.write_text("0 11 wait")
    command = [*cluster.on("alpha"), *INSTEP, "train", *alone.words, "--ranks", 2, "--out", disk / "run"]
    job = Job(command, tmp_path, FAULT_FILE=str(fault))
    assert eventually(lambda: fault.read_text() == "reached"), job.stderr
    cluster.run("alpha", "sh", "-c", f"cat /dev/zero > {disk}/filler; true")
    fault.write_text("go")
    assert "No space left on device" in job.finish(3).stderr and "Traceback" not in job.stderr
    assert "step-000000008.safetensors is whole" in job.stderr
    cluster.run("alpha", "cp", "-r", disk / "run", tmp_path)
    instep.train(out=tmp_path / "run", resume=True, ranks=1, trust_code=True)
    assert (tmp_path / "run/weights.safetensors").read_bytes() == alone.weights
