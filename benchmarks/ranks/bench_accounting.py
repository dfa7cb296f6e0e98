"""Accounting for time, and what it costs.

The job is the LSTM on the real grid data, on 2 ranks of one thread, with the default batch. For the first
row, each rank asks the kernel for its process's age, good to 10 ms, when `instep.train` closes its account.
Its clock starts with its process there; instep's own launcher normally starts it a little earlier, to count
its own work. The clock's cost is too small to see in a job, so a loop times one phase and one booked
collective, and the job's trace tells how many a step has. `--profile` is timed from outside, over the whole
command with its start-up, the operator profiler and the writing of the trace; the two commands take turns,
and each one's best of 5 counts. The report is that job's, with its ranks and epochs repeated. The tests
open such a page in Chromium, and fail on any console message or request.
"""

import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import instep
from benchmarks.harness import Figure, best_seconds, real_data
from instep._report import merge_traces, write_report

EPOCHS = 6
STOPWATCH = """
import os, sys, time, instep
from instep._ranks.world import World

def account(self, read=World.account):
    born = int(open("/proc/self/stat").read().rpartition(")")[2].split()[19]) / os.sysconf("SC_CLK_TCK")
    return read(self) | {"age": time.clock_gettime(time.CLOCK_BOOTTIME) - born}

World.account = account
instep.train(sys.argv[1], out=sys.argv[2], model="lstm", epochs=int(sys.argv[3]), split="8,1,1", threads=1)
"""


def run():
    data = real_data() / "grid/scenarios"
    with TemporaryDirectory() as name:
        scratch = Path(name)
        flags = ["--model=lstm", "--ranks=2", "--threads=1", "--split=8,1,1", f"--epochs={EPOCHS}"]
        seconds = best_seconds(
            {
                "plain": lambda: _instep(scratch, "train", data, *flags),
                "profiled": lambda: _instep(scratch, "train", data, *flags, "--profile"),
            },
            repeats=5,
        )
        # Without that variable, a rank's clock starts with its process, as it does under other launchers.
        launcher = ["run", "-n2", "--", "env", "-u", "INSTEP_STARTED"]
        _instep(scratch, *launcher, sys.executable, "-c", STOPWATCH, data, "timed", EPOCHS)
        results = [json.loads(path.read_text()) for path in scratch.rglob("result.json")]
        yield from phases([account for result in results for account in result["ranks"]])
        folder = max(scratch.glob("runs/*/trace.json"), key=os.path.getmtime).parent
        bounded = trace_size(scratch)  # it starts ranks, so it comes before this process is one
        yield clock_cost(folder)
        cost = seconds["profiled"] / seconds["plain"] - 1
        times = f"{seconds['profiled']:.2f} s beside {seconds['plain']:.2f} s"
        yield Figure("`--profile`", f"{cost:+.1%}: {times}", "under 5%", cost < 0.05)
        yield bounded
        yield report_size(folder)


def phases(accounts):
    gap = max(abs(sum(each["seconds"].values()) / each["age"] - 1) for each in accounts if "age" in each)
    other = max(each["seconds"]["other"] / each["wall_seconds"] for each in accounts)
    yield Figure(
        "The phases' sum against the process's age, worst rank", f"{gap:.2%} apart", "within 1%", gap < 0.01
    )
    yield Figure("`other`, worst rank of all runs", f"{other:.2%} of its time", "under 5%", other < 0.05)


def clock_cost(folder):
    result, trace = (json.loads((folder / name).read_text()) for name in ("result.json", "trace.json"))
    assert not trace["otherData"]["dropped_spans"]
    spans = Counter(event.get("cat") for event in trace["traceEvents"] if event["pid"] == 0)
    world, repeats = instep.init(), 100_000

    def enter_phases():
        for _ in range(repeats):
            with world.phase("compute"):
                pass

    def book_collectives():
        for _ in range(repeats):
            world._clock.book_collective("sum", perf_counter(), perf_counter(), perf_counter())

    each = best_seconds({"phase": enter_phases, "collective": book_collectives})
    spent = sum(spans[kind] * each[kind] / repeats for kind in each) / result["speed"]["steps"]
    step = result["config"]["batch_size"] / result["speed"]["windows_per_second"]
    measured = f"{spent / step:.3%}: {spent * 1e6:.1f} µs in a step of {step * 1e3:.1f} ms"
    return Figure("The phase clock", measured, "under 1%", spent < 0.01 * step)


def trace_size(scratch):
    lengths = [10_000, 30_000]
    instep.launch(lambda: [_traced(steps, scratch / str(steps)) for steps in lengths], ranks=2)
    sizes = []
    for steps in lengths:
        merge_traces(scratch / str(steps), scratch / "trace.json")
        sizes.append((scratch / "trace.json").stat().st_size)
    measured = ", ".join(
        f"{size / 1e6:.1f} MB for {n:,} steps" for size, n in zip(sizes, lengths, strict=True)
    )
    return Figure("`trace.json` of a loop on 2 ranks", measured, "bounded", sizes[1] < 1.1 * sizes[0])


def report_size(folder):
    result = json.loads((folder / "result.json").read_text())
    result["ranks"] = [result["ranks"][rank % 2] | {"rank": rank} for rank in range(64)]
    result["history"] = [result["history"][epoch % EPOCHS] | {"epoch": epoch + 1} for epoch in range(1000)]
    (folder / "result.json").write_text(json.dumps(result))
    write_report([folder], folder / "report.html")
    size, columns = (folder / "report.html").stat().st_size, len(result["data"]["columns"])
    what = f"A report of 64 ranks, 1,000 epochs and {columns} columns"
    return Figure(what, f"{size / 1e6:.2f} MB", "under 5 MB", size < 5e6)


def _traced(steps, folder):
    world = instep.init()
    world.start_trace(folder)
    for _ in range(steps):
        for phase in ("batch", "compute"):
            with world.phase(phase):
                pass
        world.barrier(name="step")
    world.finish_trace()


def _instep(folder, *words):
    done = subprocess.run(
        [sys.executable, "-m", "instep", *map(str, words)], cwd=folder, capture_output=True, text=True
    )
    if done.returncode:
        raise RuntimeError(done.stderr)
