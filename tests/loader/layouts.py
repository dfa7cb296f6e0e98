"""Write tables in chosen layouts, and read whole jobs in one process."""

from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from instep.loader import Loader


def numbered(rows):
    ids = np.arange(rows)
    return pa.table({"id": ids, "half": (ids / 2).astype(np.float32)})


def write(folder, table, cuts=(), **options):
    """One file for each piece between the cuts."""
    folder.mkdir(parents=True, exist_ok=True)
    edges = [0, *cuts, len(table)]
    for number, (start, stop) in enumerate(pairwise(edges)):
        pq.write_table(table[start:stop], folder / f"part-{number}.parquet", **options)
    return folder


def job(dataset, ranks, **options):
    return [Loader(dataset, global_size=ranks, global_rank=rank, **options) for rank in range(ranks)]


def ids(batches):
    return [inputs["id"].tolist() for inputs, _ in batches]


def global_batches(loaders):
    return [[row for batch in step for row in batch] for step in zip(*map(ids, loaders), strict=True)]


def whole(dataset, **options):
    """The inputs of a data set as one batch."""
    ((inputs, _),) = Loader(dataset, 10**6, **options)
    return inputs
