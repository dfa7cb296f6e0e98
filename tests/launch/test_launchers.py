"""One contract over every launcher that a site may have, on one host and on two."""

import json
import shutil
import sys
from functools import cache

import numpy as np
import pytest

from tests.launch.cluster import need, two_hosts
from tests.launch.processes import BIN, FAULTY, INSTEP, ROOT, Job, eventually

pytestmark = pytest.mark.slow

CHECK = "import sys; from tests.world.test_collectives import *; print('used', check_collectives(sys.argv[1]))"
LATE = """
import instep, json, time
world = instep.init()
world.start_trace("traces")
with world.phase("read"):
    time.sleep(1.0 * (world.rank == 1))
world.allreduce(1.0, name="sum")
world.barrier(name="end")
print(json.dumps([world.rank, world.local_size, world.host, world.account()["seconds"]]))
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
            return ["mpiexec.openmpi", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", 2]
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
    assert "in go_wrong" in message or fault in ("SIGKILL", "SIGSTOP", "exit", "name")


def test_hosts_share_one_clock_and_tell_waiting_from_moving(start, tmp_path):
    lines = start("hosts", sys.executable, "-c", LATE).finish().stdout.replace("[1] ", "").splitlines()
    prompt, late = sorted(map(json.loads, lines))
    assert (prompt[:3], late[:3]) == ([0, 1, "alpha"], [1, 1, "beta"])
    assert prompt[3]["wait"] > max(0.7, prompt[3]["communicate"], late[3]["wait"])
    traces = [json.loads((tmp_path / f"traces/rank-{rank}.json").read_text())["traceEvents"] for rank in (0, 1)]
    ends = [max(e["ts"] + e["dur"] for e in t if e.get("args", {}).get("collective") == "sum") for t in traces]
    assert abs(ends[0] - ends[1]) < 0.5e6  # The hosts' own clocks are 1,000 s apart.


def test_a_cut_cable_ends_the_job_on_both_hosts(cluster, tmp_path):
    script = "import instep, time\nw = instep.init()\nw.barrier()\ninstep.init(stall_timeout=2)\nprint('ready', flush=True)\n"
    script += "while True: w.barrier(); time.sleep(0.05)"
    shared = {"WORLD_SIZE": "2", "MASTER_ADDR": "alpha", "MASTER_PORT": "29511"}
    jobs = [
        Job([*cluster.on(host), sys.executable, "-c", script], tmp_path, RANK=str(rank), **shared)
        for rank, host in enumerate(["alpha", "beta"])
    ]
    try:
        for job in jobs:
            job.await_output("ready")
        cluster.run("beta", "ip", "link", "set", "cable", "down")
        assert all("network" in job.finish(3).stderr for job in jobs)
    finally:
        cluster.run("beta", "ip", "link", "set", "cable", "up")
        for job in jobs:
            job.kill()


def test_ssh_carries_arguments_as_they_are(cluster, tmp_path):
    words = ["sh", "-c", 'echo "$(hostname) $RANK $1"', "sh", "a  'b'; $c"]
    command = [*cluster.on("alpha"), *INSTEP, "run", "-H", "beta:2", "--remote-shell", cluster.start_ssh(), *words]
    assert sorted(Job(command, tmp_path).finish().stdout.splitlines()) == [f"[1] beta 1 {words[-1]}", f"beta 0 {words[-1]}"]


def test_a_host_that_cannot_be_reached_is_named(tmp_path):
    shell = "sh -c 'echo Permission denied >&2; exit 255'"
    job = Job([*INSTEP, "run", "-H", "localhost,far", "--remote-shell", shell, "sleep", 600], tmp_path).finish(2)
    assert "No rank can be started on far: Permission denied" in job.stderr


def test_a_rank_that_never_calls_init_is_named(start):
    script = "import instep, os, time; time.sleep(600 * int(os.environ['PMI_RANK'])); instep.init(stall_timeout=0.1)"
    assert 'rank 1 has not reached "init"' in start("mpich", sys.executable, "-c", script).finish(None).stderr


@pytest.fixture
def data(tmp_path):
    rows = np.sin(np.arange(400)[:, None] / [5, 11])
    np.savetxt(tmp_path / "data.csv", rows, delimiter=",", header="a,b", comments="")
    return ["data.csv", "--model", "linear", "--lookback", 8, "--horizon", 2]


def check_run(folder, hosts):
    result = json.loads((folder / "result.json").read_text())
    assert [rank["host"] for rank in result["ranks"]] == hosts
    assert result["test"]["mse"] < 1e-3 < result["test"]["baselines"]["persistence"]["mse"]
    assert len(list(folder.glob("logs/rank-*.log"))) == len(hosts)


@pytest.mark.parametrize("launcher", ["torchrun", "openmpi"])
def test_the_same_train_command(start, data, tmp_path, launcher):
    start(launcher, *INSTEP, "train", *data, "--out", "run").finish()
    check_run(tmp_path / "run", ["alpha", "alpha"])


def test_the_slurm_job_script(cluster, data, tmp_path):
    submit = ["sbatch", "--ntasks-per-node=1", "--cpus-per-task=1", ROOT / "examples/train.slurm", *data]
    job = Job([*cluster.on("alpha"), *submit], tmp_path, SLURM_CONF=str(cluster.slurm()))
    job.process.wait()
    assert eventually(lambda: list(tmp_path.glob("runs/*/report.html")) and not job.members(), 120), [
        job.stderr,
        *(path.read_text() for path in tmp_path.glob("slurm-*.out")),
    ]
    check_run(next(tmp_path.glob("runs/*")), ["alpha", "beta"])


def test_the_pbs_job_script(cluster, data, tmp_path):
    """Without PBS: the script gets the variables that it documents, and a stand-in for its remote shell."""
    (tmp_path / "nodes").write_text("alpha\nbeta\n")
    shutil.copy(ROOT / "examples/train.pbs", tmp_path)
    variables = {"PBS_NODEFILE": "nodes", "PBS_O_WORKDIR": str(tmp_path), "PBS_JOBID": "7.server"}
    variables |= {"REMOTE_SHELL": cluster.remote_shell, "ARGS": " ".join(map(str, data))}
    Job([*cluster.on("alpha"), "bash", "train.pbs"], tmp_path, **variables).finish()
    check_run(tmp_path / "runs/7", ["alpha", "beta"])
