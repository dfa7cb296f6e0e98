import dask.array as da
import numpy as np


def blobs(rows=600, width=5, centres=6, spread=2.5, seed=0):
    random = np.random.default_rng(seed)
    points = random.uniform(-10, 10, (centres, width))
    return points[random.integers(centres, size=rows)] + spread * random.standard_normal((rows, width))


def correlated(rows, width, decay=0.95, seed=0):
    random = np.random.default_rng(seed)
    rotation = np.linalg.qr(random.standard_normal((width, width)))[0]
    return (random.standard_normal((rows, width)) * decay ** np.arange(width)) @ rotation + random.random(
        width
    )


def chunked(values, *sizes):
    """A Dask array whose first blocks have these sizes. The last takes the rest."""
    return da.from_array(values, chunks=((*sizes, len(values) - sum(sizes)), *values.shape[1:]))
