"""Reduce wide rows with PCA and cluster them, on a Dask cluster: python examples/dask_clustering.py"""

import argparse

import dask.array as da
from distributed import Client

from instep.dask import PCA, KMeans, make_blobs


def main(rows):
    # For a cluster that is already running, use Client("tcp://scheduler:8786").
    with Client(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None):
        X, truth = make_blobs(rows, n_features=64, centers=12, random_state=0)

        pca = PCA(n_components=0.95)
        reduced = pca.fit_transform(X)
        share = pca.explained_variance_ratio_.sum()
        print(f"{pca.n_components_} of 64 components hold {share:.1%} of the variance")

        kmeans = KMeans(n_clusters=12, random_state=0).fit(reduced)
        print(f"k-means took {kmeans.n_iter_} iterations, and its inertia is {kmeans.inertia_:.4g}")

        # The labels are lazy. Only this table of 12 x 12 counts comes to the client.
        counts = da.bincount(truth * 12 + kmeans.labels_, minlength=144).compute().reshape(12, 12)
        print(f"{counts.max(axis=0).sum() / rows:.1%} of rows lie in a cluster that their own blob leads")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    main(parser.parse_args().rows)
