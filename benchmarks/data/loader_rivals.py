"""One shuffled epoch with another loader: python loader_rivals.py NAME FOLDER SCRATCH BATCH_SIZE

It runs in the rival's own environment and prints rows per second. Conversion to a rival's own format is
not timed, and each rival is read in the fastest way that was found for it.
"""

import os
import sys
from pathlib import Path
from time import perf_counter

SECONDS = 3  # epochs repeat for this long, and one that takes longer is cut short
TORCH = ["--no-compile", "torch==2.13.0"]
INSTALLS = {
    "merlin-dataloader": [
        TORCH,
        # Its declared dependencies include CUDA packages, which its CPU path does not use.
        ["--no-deps", "merlin-dataloader==23.8.0", "merlin-core==23.8.0"],
        ["--no-compile", "numpy<2", "pandas<1.6", "pyarrow<15", "dask==2023.5.0", "distributed==2023.5.0"],
        [
            "--no-compile",
            "numpy<2",
            "numba",
            "betterproto<2",
            "tensorflow-metadata",
            "npy-append-array",
            "pynvml<11.5",
            "tqdm",
            "setuptools<80",
        ],
    ],
    "datasets": [["--no-compile", "datasets"]],
    "litdata": [TORCH, ["--no-compile", "litdata", "pyarrow", "polars"]],
    "petastorm": [
        ["--no-compile", "petastorm", "numpy<2", "pandas<2.2", "pyarrow<15", "pyspark<4", "setuptools<80"]
    ],
}


def merlin_dataloader(files, scratch, batch_size):
    from merlin.dataloader.torch import Loader
    from merlin.io import Dataset

    loader = Loader(Dataset(files, engine="parquet", cpu=True), batch_size, shuffle=True)
    return lambda: (len(inputs["id"]) for inputs, _ in loader)


def datasets(files, scratch, batch_size):
    """From its own memory-mapped Arrow copy, which is faster than its streaming."""
    import datasets

    datasets.disable_progress_bars()
    rows = datasets.Dataset.from_parquet(files, cache_dir=str(scratch)).with_format("numpy")
    return lambda: (len(batch["id"]) for batch in rows.shuffle(seed=0).iter(batch_size))


def litdata(files, scratch, batch_size):
    import litdata
    from litdata.streaming.item_loader import ParquetLoader

    scratch.mkdir(parents=True, exist_ok=True)
    for file in files:
        (scratch / Path(file).name).hardlink_to(file)
    litdata.index_parquet_dataset(str(scratch))
    rows = litdata.StreamingDataset(str(scratch), item_loader=ParquetLoader(), shuffle=True)
    return lambda: (len(batch["id"]) for batch in litdata.StreamingDataLoader(rows, batch_size=batch_size))


def petastorm(files, scratch, batch_size):
    """It shuffles the row groups and the rows within each, which mixes less than the others do."""
    from petastorm import make_batch_reader

    def sizes():
        urls = [f"file://{file}" for file in files]
        with make_batch_reader(urls, shuffle_rows=True, workers_count=os.cpu_count()) as groups:
            for group in groups:
                for start in range(0, len(group.id), batch_size):
                    batch = {
                        name: array[start : start + batch_size] for name, array in group._asdict().items()
                    }
                    yield len(batch["id"])

    return sizes


def main(name, folder, scratch, batch_size):
    files = sorted(map(str, Path(folder).glob("*.parquet")))
    epoch = globals()[name.replace("-", "_")](files, Path(scratch), int(batch_size))
    best, deadline = 0.0, perf_counter() + SECONDS
    while perf_counter() < deadline:
        start, first, rows = perf_counter(), None, 0
        for size in epoch():
            first, rows = first or perf_counter(), rows + size
            if perf_counter() > first + SECONDS:
                start = first  # a part of an epoch must not pay for all of its start
                break
        best = max(best, rows / (perf_counter() - start))
    print(best, flush=True)
    os._exit(0)  # Merlin's reader thread can crash an interpreter that is shutting down.


if __name__ == "__main__":
    main(*sys.argv[1:])
