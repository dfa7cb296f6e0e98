"""K-means, PCA and truncated SVD on Dask.

Data is float64, in 8 blocks, already in the memory of single-threaded worker processes, one for each
core (4 at most). scikit-learn gets the same rows in one array, and the same cores. The k-means data is
12 Gaussian blobs that overlap. instep and scikit-learn take turns, and each one's best of 2 counts
(one run from the poor start).
dask-ml is timed once, on a cluster of its own, after a warm-up. Its k-means is stopped after 5
iterations, because left alone it runs for minutes. Its time is a lower bound, and its inertia may be too high
to prove anything. So instep's inertia is checked against the lower of dask-ml's and that of scikit-learn's
converged fit from its own k-means++ start. The first row's fit may converge in very few iterations;
the row from the poor start shows what many cost.
dask-ml's PCA and
TruncatedSVD use their fastest setting, a randomised solver with no power iteration, which is not exact.
Client memory is the peak of Python's and NumPy's allocations while all three estimators fit.
"""

import json
import subprocess
import sys
import tempfile
import tracemalloc
from pathlib import Path

import numpy as np
import sklearn.cluster
import sklearn.decomposition
from sklearn.metrics import pairwise_distances_argmin_min
from threadpoolctl import threadpool_limits

from benchmarks.harness import Figure, best_seconds, rival_python
from benchmarks.peers.dask_fits import COMPONENTS, CORES, KMEANS, held, start_cluster
from instep.dask import PCA, KMeans, TruncatedSVD, make_blobs

ROWS, BLOCKS = 2_000_000, 8


def run():
    for figure in figures():
        print(f"{figure.what}: {figure.measured}", file=sys.stderr)
        yield figure


def figures():
    python = rival_python("dask-ml", ["dask-ml"])
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_data(folder)
        script = Path(__file__).with_name("dask_fits.py")
        rival = json.loads(subprocess.check_output([python, script, folder], stderr=sys.stderr))
        with start_cluster(), threadpool_limits(CORES):
            yield from k_means(sorted(folder.glob("blobs-*.npy")), rival["KMeans"])
            yield from decompositions(sorted(folder.glob("tall-*.npy")), rival)
            yield client_memory()


def write_data(folder):
    blobs, _ = make_blobs(ROWS, 28, 12, cluster_std=4.0, n_parts=BLOCKS, random_state=0, dtype="float64")
    random = np.random.default_rng(0)
    scales = 10 * 0.97 ** np.arange(128)
    for number in range(BLOCKS):
        np.save(folder / f"blobs-{number}.npy", blobs.blocks[number].compute(scheduler="sync"))
        tall = random.random((ROWS // BLOCKS, 128))
        np.save(folder / f"tall-{number}.npy", np.multiply(tall, scales, out=tall))


def k_means(files, rival):
    data, local = held(files), np.concatenate([np.load(file, mmap_mode="r") for file in files])
    ours = KMeans(**KMEANS, max_samples_per_batch=16384.0, random_state=0)
    seconds = best_seconds({"ours": lambda: ours.fit(data)}, 2)["ours"]
    ratio = rival["seconds"] / seconds
    stopped = (pairwise_distances_argmin_min(local, np.array(rival["value"]))[1] ** 2).sum()
    converged = sklearn.cluster.KMeans(12, tol=1e-5, random_state=0).fit(local).inertia_
    inertia = ours.inertia_ / min(stopped, converged)
    yield Figure(
        "KMeans, 12 clusters, 2 million x 28, beside dask-ml",
        f"{seconds:.2f} s against {rival['seconds']:.1f} s ({ours.n_iter_} and {rival['iterations']} "
        f"iterations; dask-ml was stopped): {ratio:.0f} times faster; inertia {inertia:.4f} of the lower of "
        "dask-ml's and scikit-learn's",
        "3 times faster, inertia at most 1.01 of the lower",
        ratio >= 3 and inertia <= 1.01,
    )
    starts = {"a good start": ours.cluster_centers_ + 3, "a poor start (the first 12 rows)": local[:12]}
    for name, start in starts.items():
        settings = {"n_clusters": 12, "init": start, "max_iter": KMEANS["max_iter"], "tol": KMEANS["tol"]}
        ours, theirs = KMeans(**settings), sklearn.cluster.KMeans(**settings)
        yield from_one_start(name, ours, data, theirs, local, repeats=2 if "good" in name else 1)


def from_one_start(name, ours, data, theirs, local, repeats):
    seconds = best_seconds({"ours": lambda: ours.fit(data), "theirs": lambda: theirs.fit(local)}, repeats)
    ratio, gap = (
        seconds["ours"] / seconds["theirs"],
        abs(ours.cluster_centers_ - theirs.cluster_centers_).max(),
    )
    return Figure(
        f"The same, beside scikit-learn, from {name}",
        f"{seconds['ours']:.2f} s against {seconds['theirs']:.2f} s: {ratio:.2f} of its time; "
        f"{ours.n_iter_} and {theirs.n_iter_} iterations; centres differ by {gap:.0e}",
        "at most 1.5, the same centres",
        ratio <= 1.5 and gap < 1e-8,
    )


def decompositions(files, rival):
    data, local = held(files), np.concatenate([np.load(file, mmap_mode="r") for file in files])
    references = {
        PCA: sklearn.decomposition.PCA(COMPONENTS),
        TruncatedSVD: sklearn.decomposition.TruncatedSVD(COMPONENTS, algorithm="arpack", random_state=0),
    }
    # The triangular factor has the data's singular values and vectors, and spares ARPACK its many passes.
    inputs = {PCA: local, TruncatedSVD: np.linalg.cholesky(local.T @ local).T}
    for kind, reference in references.items():
        ours, theirs = kind(COMPONENTS), rival[kind.__name__]
        seconds = best_seconds({"ours": lambda: ours.fit(data)}, 2)["ours"]  # noqa: B023
        reference.fit(inputs[kind])
        gap, ratio = abs(ours.components_ - reference.components_).max(), theirs["seconds"] / seconds
        their_error = abs(theirs["value"] / reference.singular_values_ - 1).max()
        yield Figure(
            f"{kind.__name__}, {COMPONENTS} components, 2 million x 128, one pass",
            f"{seconds:.2f} s against dask-ml's {theirs['seconds']:.1f} s: {ratio:.0f} times faster "
            f"(its singular values are off by up to {their_error:.0%}); components differ by {gap:.0e} from "
            "scikit-learn's",
            "2 times faster, equal to scikit-learn",
            ratio >= 2 and gap < 1e-8,
        )


def client_memory():
    peaks = []
    for rows in (200_000, 2_000_000):
        data, _ = make_blobs(rows, 28, 12, n_parts=BLOCKS, random_state=0)
        tracemalloc.start()
        for estimator in (KMeans(12, random_state=0), PCA(COMPONENTS), TruncatedSVD(COMPONENTS)):
            estimator.fit(data)
        peaks.append(tracemalloc.get_traced_memory()[1] / 1e6)
        tracemalloc.stop()
    return Figure(
        "Client memory at 22 MB and at 224 MB of data",
        f"{peaks[0]:.1f} MB and {peaks[1]:.1f} MB",
        "flat: under 2 MB more",
        peaks[1] < peaks[0] + 2,
    )
