"""The Dask benchmark's cluster and settings. As a script, it times dask-ml on the data in a folder.

dask-ml lives in an environment of its own, so this file imports nothing from the project.
"""

import json
import os
import sys
import warnings
from pathlib import Path
from time import perf_counter

import dask
import dask.array as da
import numpy as np
from distributed import Client, wait

KMEANS = {"n_clusters": 12, "max_iter": 371, "tol": 1e-5, "oversampling_factor": 3}
RIVAL_ITERATIONS = 5
COMPONENTS = 10
CORES = min(4, len(os.sched_getaffinity(0)))


def start_cluster():
    return Client(
        n_workers=CORES, threads_per_worker=1, host="127.0.0.1", dashboard_address=None, memory_limit=0
    )


def held(files):
    """The blocks in these files, in the workers' memory."""
    shapes = [np.load(file, mmap_mode="r").shape for file in files]
    blocks = [da.from_delayed(dask.delayed(np.load)(f), s, float) for f, s in zip(files, shapes, strict=True)]
    data = da.concatenate(blocks).persist()
    wait(data)
    return data


def timed(estimator, data, attribute):
    start = perf_counter()
    estimator.fit(data)
    seconds = perf_counter() - start
    print(f"dask-ml's {type(estimator).__name__}: {seconds:.1f} s", file=sys.stderr)
    return {"seconds": seconds, "value": np.asarray(getattr(estimator, attribute), float).tolist()}


def main(folder):
    from dask_ml.cluster import KMeans
    from dask_ml.decomposition import PCA, TruncatedSVD

    results = {}
    with start_cluster():
        # The first fit pays for imports and compiling.
        warm_up = da.random.default_rng(0).random((400, 28), chunks=(100, 28))
        KMeans(2, max_iter=2, init_max_iter=2, random_state=0).fit(warm_up)
        data = held(sorted(folder.glob("blobs-*.npy")))
        # Its inertia_ can be a sum of unsquared distances, so the benchmark scores its centres instead.
        model = KMeans(**KMEANS | {"max_iter": RIVAL_ITERATIONS}, random_state=0)
        results["KMeans"] = timed(model, data, "cluster_centers_") | {"iterations": model.n_iter_}
        data = held(sorted(folder.glob("tall-*.npy")))
        pca = PCA(COMPONENTS, svd_solver="randomized", iterated_power=0, random_state=0)
        results["PCA"] = timed(pca, data, "singular_values_")
        svd = TruncatedSVD(COMPONENTS, algorithm="randomized", n_iter=0, random_state=0)
        results["TruncatedSVD"] = timed(svd, data, "singular_values_")
    print(json.dumps(results))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main(Path(sys.argv[1]))
