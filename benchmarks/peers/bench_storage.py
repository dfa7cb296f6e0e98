"""Storage benchmark

Beside dlio-benchmark 2.0.0, both read the same cached files on 2 ranks with a step of 10 µs, verify
checksums, and meet at a barrier in each step. CPU time counts all ranks during the epochs only; start-up is
the command's wall time outside the epochs. cosmoflow and resnet50 have their real sample sizes, and unet3d's
samples are 24 MB. Beside fio, there is no step time, both have 4 readers (fio: psync) and the same transfer
size, and each figure is the best of 3 turns. fio verifies nothing. The known delay is
`reader.preprocess_time`, so AU by hand is step x threads / (batch x delay). From the page cache, at over
10 GB/s, the limit is the client's CPU. Python takes 10 to 16% of it, to parse each file, time each read and
hand over each sample in order, and checksums take as much again.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from time import perf_counter

from benchmarks.harness import Figure, Unavailable
from benchmarks.peers import dlio

GB = 1e9
DATA_SETS = {
    "cosmoflow": ["dataset.num_files_train=256"],
    "resnet50": ["dataset.num_files_train=4", "reader.batch_size=417"],  # whole batches, which DLIO needs
    "unet3d": [
        "dataset.num_files_train=28",
        "dataset.record_length=24000000",
        "dataset.record_length_stdev=0",
    ],
}
_numbers = count()


def instep(action: str, workload: str, ranks: int, folder: Path, params: list[str], *flags: str) -> dict:
    """The summary of a run, with the command's wall seconds."""
    out = folder / f"out-{next(_numbers)}"
    command = [sys.executable, "-m", "instep", "storage", action, "-w", workload, "-g", "h100", "-c", "open"]
    command += ["-n", str(ranks), "-r", str(out), *flags, "-p", *params, "checkpoint.model_size=0"]
    began = perf_counter()
    done = subprocess.run(command, capture_output=True, text=True)
    seconds = perf_counter() - began
    if done.returncode:
        raise RuntimeError(done.stderr)
    return (json.loads((out / "summary.json").read_text()) if action == "run" else {}) | {"wall": seconds}


def au_figures(folder: Path) -> Iterator[Figure]:
    data = [
        f"dataset.data_folder={folder}/small",
        "dataset.num_files_train=6000",
        "dataset.record_length=65536",
    ]
    instep("datagen", "cosmoflow", 2, folder, data)
    summary = instep("run", "cosmoflow", 8, folder, data)
    steps = {step for rank in summary["ranks"] for step in rank["steps"]}
    au = summary["metric"]["train_au_mean_percentage"]
    yield Figure(
        "cosmoflow, h100, 8 accelerators, 6,000 files of 64 KiB",
        f"{summary['epochs']} epochs of {max(steps)} steps, "
        f"{min(summary['samples_read']):,} samples each; AU {au:.1f}%",
        "5 of 750; 6,000",
        steps == {750} and summary["samples_read"] == [6000] * 5,
    )
    short = [*data, "dataset.num_files_train=1000", "train.epochs=2"]
    summary = instep("run", "cosmoflow", 2, folder, [*short, "reader.data_loader=synthetic"])
    au = summary["metric"]["train_au_mean_percentage"]
    stated = summary["harness_floor_au_percentage"]
    yield Figure(
        "AU with no reads, 3.5 ms step, 2 ranks",
        f"{au:.1f}% (the report states {stated:.1f}%)",
        ">= 95%",
        au >= 95,
    )
    for threads, batch, delay in ((1, 1, 0.007), (4, 2, 0.01)):
        slowed = [
            f"reader.read_threads={threads}",
            f"reader.batch_size={batch}",
            f"reader.preprocess_time={delay}",
        ]
        summary = instep("run", "cosmoflow", 2, folder, [*short, "train.epochs=1", *slowed])
        au, by_hand = summary["metric"]["train_au_mean_percentage"], 100 * 0.0035 * threads / (batch * delay)
        yield Figure(
            f"AU with a delay of {delay * 1000:.0f} ms, {threads} thread(s), batch {batch}",
            f"{au:.1f}%, by hand {by_hand:.1f}%; limit: {summary['diagnosis']['limit']}",
            "within 3 points",
            abs(au - by_hand) <= 3,
        )
    shutil.rmtree(folder / "small")


def dlio_figures(workload: str, folder: Path, data: list[str]) -> Iterator[Figure]:
    params = [*data, "train.computation_time=0.00001", "train.epochs=3"]
    their_startup, their_cpu = dlio.timed_run(workload, 2, folder / f"dlio-{workload}", params)
    summary = instep("run", workload, 2, folder, params)
    gigabytes, cpu = sum(summary["io"]["bytes_read"]) / GB, sum(summary["io"]["cpu_seconds"])
    yield Figure(
        f"{workload}: GB per CPU second, beside DLIO",
        f"{gigabytes / cpu:.2f} against {gigabytes / their_cpu:.2f}: {their_cpu / cpu:.1f}x",
        ">= 2x",
        their_cpu >= 2 * cpu,
    )
    startup = summary["wall"] - sum(summary["io"]["seconds"])
    yield Figure(
        f"{workload}: start-up, beside DLIO",
        f"{startup:.2f} s against {their_startup:.1f} s: {their_startup / startup:.0f}x",
        ">= 3x",
        their_startup >= 3 * startup,
    )


def fio_rate(files: list[Path], transfer: int, direct: bool, loops: int) -> float:
    command = ["fio", "--output-format=json", "--readonly", "--rw=read", "--ioengine=psync", "--invalidate=0"]
    command += [f"--bs={transfer}", f"--direct={int(direct)}", f"--loops={loops}", "--group_reporting"]
    command += ["--file_service_type=sequential", "--openfiles=1"]
    for job in range(4):
        command += [f"--name={job}", "--filename=" + ":".join(path.name for path in files[job::4])]
    output = subprocess.check_output(command, cwd=files[0].parent)
    return json.loads(output)["jobs"][0]["read"]["bw_bytes"]


def fio_figures(workload: str, folder: Path, data: list[str]) -> Iterator[Figure]:
    files = sorted((folder / workload / "train").iterdir())
    ways = {"from the disk (direct I/O)": ["--direct"], "cached, --no-verify": ["--no-verify"], "cached": []}
    for way, flags in ways.items():
        direct = "--direct" in flags
        transfer, loops = (2**20, 1) if direct else (2**18, 4)
        params = [*data, "train.computation_time=0", "reader.read_threads=2", f"train.epochs={loops}"]
        ours = theirs = 0.0
        for _ in range(3):
            theirs = max(theirs, fio_rate(files, transfer, direct, loops))
            io = instep("run", workload, 2, folder, [*params, f"reader.transfer_size={transfer}"], *flags)[
                "io"
            ]
            ours = max(ours, sum(io["bytes_read"]) / sum(io["seconds"]))
        measured = f"{ours / GB:.2f} against {theirs / GB:.2f} GB/s: {ours / theirs:.0%}"
        yield Figure(f"{workload}: read rate {way}, beside fio", measured, ">= 90%", ours >= 0.9 * theirs)


def run() -> Iterator[Figure]:
    if not shutil.which("fio"):
        raise Unavailable("fio is not installed")
    dlio.install()
    # Not /tmp, which is often in memory.
    with tempfile.TemporaryDirectory(prefix="storage-", dir=dlio.FOLDER.parent) as scratch:
        folder = Path(scratch)
        yield from au_figures(folder)
        for workload, sizes in DATA_SETS.items():
            data = [f"dataset.data_folder={folder / workload}", *sizes]
            instep("datagen", workload, 2, folder, data)
            subprocess.run(["sync", *(folder / workload / "train").iterdir()], check=True)
            yield from dlio_figures(workload, folder, data)
            if workload != "resnet50":
                yield from fio_figures(workload, folder, data)
            shutil.rmtree(folder / workload)
