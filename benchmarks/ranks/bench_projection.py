"""The sweep's projection beside runs over slow links.

A sweep of the LSTM on the real grid data, on 1 and 2 ranks of one host with batches of 256 and 1,024, gives
the costs. Each row is then a run of `instep train` that the fit never saw: every rank has a network namespace
of its own, joined to a bridge by a link that `tc tbf` limits in both directions. The projection is told the
link's rate and a latency of 50 µs, and nothing else. Every rank has one thread; where ranks outnumber cores,
the link is slow enough that they mostly sleep. It needs root, for `ip netns`.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from benchmarks.harness import Figure, Unavailable, real_data
from instep._base.files import read_json
from instep._sweep.outcomes import curves_of, outcome_of
from instep._sweep.plan import read_plan
from instep._sweep.projection import Network
from instep._sweep.scaling import costs_of

INSTEP = [sys.executable, "-m", "instep"]
# Ranks, global batch, Mbit/s and epochs: from mostly compute to mostly network.
CASES = [(2, 1024, 2000, 16), (2, 512, 1000, 12), (2, 256, 400, 6), (3, 256, 200, 4), (4, 512, 100, 4)]


def shell(*words):
    try:
        subprocess.run(list(map(str, words)), check=True, capture_output=True, text=True)
    except subprocess.CalledProcessError as error:
        raise RuntimeError(f"{' '.join(error.cmd)}: {error.stderr}") from error


@contextmanager
def limited_network(hosts, megabits):
    """Yield the names of `hosts` namespaces. They reach each other, and nothing else."""
    hub, *names = (f"instep-{os.getpid()}-{part}" for part in ("hub", *range(hosts)))
    limit = ["root", "tbf", "rate", f"{megabits}mbit", "burst", "72kb", "limit", "4mb"]
    with ExitStack() as undo:
        for name in (hub, *names):
            shell("ip", "netns", "add", name)
            undo.callback(shell, "ip", "netns", "delete", name)
        shell("ip", "-n", hub, "link", "add", "switch", "up", "type", "bridge")
        for number, name in enumerate(names):
            port = f"port{number}"
            shell("ip", "-n", hub, "link", "add", port, "type", "veth", "peer", "name", "eth0", "netns", name)
            shell("ip", "-n", hub, "link", "set", port, "master", "switch", "up")
            shell("ip", "-n", name, "address", "add", f"10.77.0.{number + 1}/24", "dev", "eth0")
            for device in ("lo", "eth0"):
                shell("ip", "-n", name, "link", "set", device, "up")
            for place, device in ((hub, port), (name, "eth0")):
                shell("tc", "-n", place, "qdisc", "add", "dev", device, *limit)
        yield names


def train_across(names, arguments, out):
    job = {"WORLD_SIZE": str(len(names)), "MASTER_ADDR": "10.77.0.1", "MASTER_PORT": "29500"}
    with ExitStack() as undo, tempfile.TemporaryFile("w+") as log:
        ranks = []
        for rank, name in enumerate(names):
            command = [
                "ip",
                "netns",
                "exec",
                name,
                *INSTEP,
                "train",
                "--model=lstm",
                *map(str, arguments),
                "--out",
                out,
            ]
            environment = os.environ | job | {"RANK": str(rank), "GLOO_SOCKET_IFNAME": "eth0"}
            ranks.append(
                undo.enter_context(subprocess.Popen(command, env=environment, stdout=log, stderr=log))
            )
            undo.callback(ranks[-1].kill)
        if any(rank.wait(timeout=300) for rank in ranks):
            log.seek(0)
            raise RuntimeError(log.read())
    return read_json(out / "result.json")


def run():
    if not (shutil.which("ip") and shutil.which("tc")):
        raise Unavailable("it needs ip and tc, from iproute2")
    try:
        with limited_network(1, 100):
            pass
    except RuntimeError as error:
        raise Unavailable(f"network namespaces cannot be made: {error}") from error
    job = [real_data() / "grid/scenarios", "--split", "8,1,1", "--threads", 1]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        grid = ["--ranks", "1,2", "--batch-size", "256,1024", "--epochs", 12]
        shell(*INSTEP, "sweep", *job, *grid, "--out", folder / "sweep")
        plan = read_plan(folder / "sweep")
        curves = curves_of([outcome_of(plan, cell) for cell in plan.cells])
        costs = costs_of(curves["lstm-b256"], curves)
        for number, (ranks, batch, megabits, epochs) in enumerate(CASES):
            with limited_network(ranks, megabits) as names:
                arguments = [*job, "--batch-size", batch, "--epochs", epochs]
                result = train_across(names, arguments, folder / str(number))
            windows = result["data"]["windows"]["train"] * epochs / result["speed"]["steps"]
            step = costs.step(ranks, windows, Network(megabits * 1e6, 50e-6))
            measured = result["speed"]["windows_per_second"]
            error = step.windows_per_second / measured - 1
            yield Figure(
                f"{ranks} ranks, batch {batch:,}, {megabits:,} Mbit/s "
                f"({step.reduce / (step.reduce + step.compute):.0%} of a step in the reduction)",
                f"{step.windows_per_second:,.0f} windows/s projected, {measured:,.0f} run: {error:+.1%}",
                "within 20%",
                abs(error) <= 0.2,
            )
