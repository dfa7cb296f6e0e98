"""Small tables whose right reading is known."""

from datetime import datetime, timedelta

import numpy as np

from instep._data import ReadOptions, read

START = datetime(2024, 3, 11)
TIMES = [START + timedelta(hours=2 * row) for row in range(40)]
VALUES = np.column_stack(
    [np.random.default_rng(0).uniform(*span, len(TIMES)).round(2) for span in ((-5, 9), (900, 2500))]
)


def csv_text(separator=",", time=str, number=str, header=("time", "temp", "load"), end="\n"):
    rows = [header, *([time(t), *map(number, row)] for t, row in zip(TIMES, VALUES.tolist(), strict=True))]
    return "".join(separator.join(row) + end for row in rows)


def read_text(folder, content, name="data.csv", **options):
    path = folder / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read(path, ReadOptions(**options))


def timed(times, values=None):
    """A table of one signal, x, which counts the rows unless `values` are given."""
    pairs = zip(times, range(len(times)) if values is None else values, strict=True)
    return "time,x\n" + "".join(f"{time},{value}\n" for time, value in pairs)


def labels(dataset):
    return dataset.time_labels(np.arange(len(dataset.values)))
