"""KMeans."""

import warnings
from functools import partial
from math import ceil
from typing import Any, Self

import dask.array as da
import numpy as np
from sklearn.base import ClusterMixin
from sklearn.exceptions import ConvergenceWarning

from instep._base.errors import InputError, whole_number
from instep.dask._blocks.arrays import Array, to_host
from instep.dask._blocks.passes import Passes
from instep.dask._blocks.table import Table
from instep.dask._clustering.lloyd import inertia, lloyd
from instep.dask._clustering.nearest import distances, nearest
from instep.dask._clustering.rows import Rows
from instep.dask._clustering.seeding import random_centres, scalable_centres
from instep.dask._estimator import DaskEstimator
from instep.dask._settings import choice, non_negative, seed_of

_STARTS = ("scalable-k-means++", "k-means||", "k-means++", "random")


class KMeans(ClusterMixin, DaskEstimator):
    """K-means on a Dask array or DataFrame. One seed gives one result, whatever the chunks and workers.

    Parameters
    ----------
    n_clusters : the number of centres.
    client : the `distributed.Client` to fit on. By default the current one, or else local threads.
    init : "scalable-k-means++" (also called "k-means||" and "k-means++"), "random", or the centres.
    n_init : how many starts to try, keeping the best. "auto" is 10 for "random", and otherwise 1.
    max_iter : the most iterations for each start.
    tol : stop once the centres' squared shift is at most this times the columns' mean variance.
    oversampling_factor : each round of k-means|| draws this many candidates for each cluster.
    max_samples_per_batch : the most rows whose distances to all centres are held at once.
    random_state : an integer, a NumPy generator, or None.

    Attributes
    ----------
    cluster_centers_ : a NumPy array, in float64.
    labels_ : each training row's cluster: lazy, and of the same kind as X.
    inertia_ : the weighted sum of squared distances to the nearest centres.
    n_iter_ : the iterations that the best start took.
    """

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        client: Any = None,
        init: Any = "scalable-k-means++",
        n_init: int | str = "auto",
        max_iter: int = 300,
        tol: float = 1e-4,
        oversampling_factor: float = 2,
        max_samples_per_batch: float = 32768,
        random_state: Any = None,
    ) -> None:
        self.n_clusters = n_clusters
        self.client = client
        self.init = init
        self.n_init = n_init
        self.max_iter = max_iter
        self.tol = tol
        self.oversampling_factor = oversampling_factor
        self.max_samples_per_batch = max_samples_per_batch
        self.random_state = random_state

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Find the centres. `sample_weight` has one number for each row, in any chunks. `y` is ignored."""
        table = Table(X)
        count, batch = whole_number("n_clusters", self.n_clusters), self._batch()
        max_iter, tol = whole_number("max_iter", self.max_iter), non_negative("tol", self.tol)
        each_round = max(1, ceil(count * non_negative("oversampling_factor", self.oversampling_factor)))
        given, tries = self._starts(count, table.schema.width)
        seed = seed_of(self.random_state)

        with Passes(self.client, table.lazy) as passes:
            rows = Rows(passes, table, sample_weight)
            if rows.weighted_count < count:
                kept = "" if sample_weight is None else f", {rows.weighted_count} with a weight above zero"
                raise InputError(
                    f"n_clusters={count} is more than the rows of X (n_samples={rows.count}{kept}). "
                    "Lower n_clusters, or give more rows."
                )
            results = []
            for attempt in range(tries):
                if given is not None:
                    start = given
                elif self.init == "random":
                    start = random_centres(rows, count, (seed, attempt))
                else:
                    start = scalable_centres(rows, count, each_round, batch, (seed, attempt))
                centres, iterations = lloyd(rows, start, max_iter, tol, batch)
                results.append((*inertia(rows, centres, batch), centres, iterations))

        # Starts that reach one answer tie but for rounding, which must not pick the clusters' order.
        least = min(result[0] for result in results)
        best = next(result for result in results if result[0] <= least * (1 + 1e-10))
        self.inertia_, used, self.cluster_centers_, self.n_iter_ = best
        self._remember(table.schema)
        self.labels_ = self._labels(table)
        if isinstance(labels := self.labels_, da.Array) and np.isnan(labels.shape[0]):
            self.labels_ = da.Array(labels.dask, labels.name, (tuple(rows.given_sizes),), meta=labels)
        if used < count:
            message = f"Only {used} of the {count} clusters have rows. X may have too few distinct rows."
            warnings.warn(message, ConvergenceWarning, stacklevel=2)
        return self

    def predict(self, X: Any) -> Any:
        """The number of each row's nearest centre: lazy, and of the same kind as X."""
        return self._labels(self._like_training_data(X))

    def fit_predict(self, X: Any, y: Any = None, sample_weight: Any = None) -> Any:
        """Fit, and return `labels_`."""
        return self.fit(X, sample_weight=sample_weight).labels_

    def transform(self, X: Any) -> Any:
        """Each row's distance to every centre: lazy, and of the same kind as X."""
        table = self._like_training_data(X)
        measure = partial(distances, centres=self._centres())
        return table.map_rows(measure, list(self.get_feature_names_out()), table.schema.dtype)

    def fit_transform(self, X: Any, y: Any = None, sample_weight: Any = None) -> Any:
        """Fit, and return `transform(X)`."""
        return self.fit(X, sample_weight=sample_weight).transform(X)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Minus the inertia of X."""
        table = self._like_training_data(X)
        with Passes(self.client, table.lazy) as passes:
            return -inertia(Rows(passes, table, sample_weight), self._centres(), self._batch())[0]

    @property
    def _n_features_out(self) -> int:
        return len(self.cluster_centers_)

    def _batch(self) -> int:
        return whole_number("max_samples_per_batch", self.max_samples_per_batch)

    def _centres(self) -> np.ndarray:
        """A copy, so that a lazy result does not change with `cluster_centers_`."""
        return np.array(self.cluster_centers_, np.float64)

    def _labels(self, table: Table) -> Any:
        return table.map_rows(partial(_label, centres=self._centres(), batch=self._batch()), None, np.int32)

    def _starts(self, count: int, width: int) -> tuple[np.ndarray | None, int]:
        """The centres that the user gave, if any, and the number of starts."""
        tries = None if self.n_init == "auto" else whole_number("n_init", self.n_init)
        if isinstance(self.init, str):
            is_random = choice("init", self.init, _STARTS) == "random"
            return None, tries or (10 if is_random else 1)
        try:
            given = to_host(self.init).astype(np.float64)
        except (TypeError, ValueError) as error:
            raise InputError(f"init must be an array of centres or one of {_STARTS}: {error}.") from None
        if given.shape != (count, width):
            raise InputError(
                f"init has the shape {given.shape}, but {count} clusters of {width} columns "
                f"need {count, width}."
            )
        if not np.isfinite(given).all():
            raise InputError(f"init holds {given[~np.isfinite(given)][0]}. Centres must be finite.")
        return given, 1


def _label(rows: Array, *, centres: np.ndarray, batch: int) -> Array:
    return nearest(rows, centres, batch).labels
