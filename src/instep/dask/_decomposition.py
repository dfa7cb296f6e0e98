"""PCA and TruncatedSVD."""

from functools import partial
from numbers import Integral, Real
from typing import Any, Self

import numpy as np
from sklearn.utils.validation import check_is_fitted

from instep._base.errors import InputError, whole_number
from instep.dask._blocks.arrays import Array, namespace, tiles
from instep.dask._blocks.passes import Passes
from instep.dask._blocks.table import Table
from instep.dask._estimator import DaskEstimator
from instep.dask._settings import choice, seed_of
from instep.dask._spectrum import Spectrum, exact_spectrum, randomized_spectrum

_SOLVERS = ("auto", "full", "covariance_eigh", "jacobi", "randomized")
_WIDE = 2048  # beyond this, "auto" is randomised if few components are wanted
_WIDEST_EXACT = 8192  # a scatter matrix of 512 MiB


class _Decomposition(DaskEstimator):
    _centred: bool
    n_components: Any
    svd_solver: str
    iterated_power: int
    n_oversamples: int
    random_state: Any

    def fit(self, X: Any, y: Any = None) -> Self:
        """Find the components of X, a Dask array or DataFrame. `y` is ignored."""
        table = Table(X)
        count, share = self._wanted(table.schema.width)
        spectrum = self._spectrum(table, count)
        rows, width = spectrum.moments.count, table.schema.width
        rank, freedom = min(rows, width), rows - self._centred
        variances, total = spectrum.spread / freedom, spectrum.moments.squares.sum() / freedom
        ratios = variances / total if total else np.zeros_like(variances)
        if share is not None:
            count = min(rank, int(np.searchsorted(ratios.cumsum(), share, side="right")) + 1)
        count = count or rank
        rest = variances[count:].sum() if len(variances) == width else total - variances[:count].sum()

        self._remember(table.schema)
        self.n_samples_, self.n_components_ = rows, count
        self.mean_ = spectrum.moments.mean
        self.components_ = spectrum.vectors[:count].copy()
        self.singular_values_ = spectrum.values[:count]
        self.explained_variance_ = variances[:count]
        self.explained_variance_ratio_ = ratios[:count]
        self.noise_variance_ = max(float(rest), 0.0) / (rank - count) if count < rank else 0.0
        return self

    def transform(self, X: Any) -> Any:
        """The rows of X in terms of the components: lazy, and of the same kind as X."""
        table = self._like_training_data(X)
        mean = self.mean_ if self._centred else None
        project = partial(_affine, before=mean, matrix=self.components_.T / self._scale(), after=None)
        return table.map_rows(project, list(self.get_feature_names_out()), table.schema.dtype)

    def inverse_transform(self, X: Any) -> Any:
        """The rows that `transform` would turn into X: lazy, and of the same kind as X."""
        check_is_fitted(self)
        table = Table(X)
        if table.schema.width != self.n_components_:
            raise InputError(
                f"X has {table.schema.width} columns, but there are {self.n_components_} components. "
                "Pass what transform gave."
            )
        mean = self.mean_ if self._centred else None
        restore = partial(_affine, before=None, matrix=self.components_ * self._scale()[:, None], after=mean)
        columns = list(getattr(self, "feature_names_in_", range(self.n_features_in_)))
        return table.map_rows(restore, columns, table.schema.dtype)

    @property
    def _n_features_out(self) -> int:
        return self.n_components_

    def _scale(self) -> np.ndarray:
        return np.ones(self.n_components_)

    def _wanted(self, width: int) -> tuple[int | None, float | None]:
        """A number of components or a share of the variance; neither means all components."""
        wanted: Any = self.n_components
        if wanted is None:
            return None, None
        if self._centred and isinstance(wanted, Real) and 0 < float(wanted) < 1:
            return None, float(wanted)
        if self._centred and isinstance(wanted, Real) and not isinstance(wanted, Integral) and wanted == 1:
            raise InputError(
                "n_components=1.0 could mean one component or all of the variance. "
                "Give 1 for one component, or None for all."
            )
        count = whole_number("n_components", wanted)
        if count > width:
            raise InputError(f"n_components={count} is more than X's n_features={width}. Lower it.")
        return count, None

    def _spectrum(self, table: Table, count: int | None) -> Spectrum:
        solver, width = choice("svd_solver", self.svd_solver, _SOLVERS), table.schema.width
        iterations = whole_number("iterated_power", self.iterated_power, least=0)
        extra = whole_number("n_oversamples", self.n_oversamples, least=0)
        if solver == "auto" and count and width > _WIDE and (count < width / 4 or width > _WIDEST_EXACT):
            solver = "randomized"
        if solver == "randomized" and count is None:
            raise InputError(f"The randomized solver needs a whole n_components, not {self.n_components!r}.")
        if solver != "randomized" and width > _WIDEST_EXACT:
            raise InputError(
                f"X has {width} columns, and the exact solver takes at most {_WIDEST_EXACT}. "
                "Set n_components to a whole number, with svd_solver='auto' or 'randomized'."
            )
        with Passes(self.client, table.lazy) as passes:
            problem = passes, table.blocks(), table.schema, self._centred, max(count or 1, 1 + self._centred)
            if solver != "randomized":
                return exact_spectrum(*problem)
            seed = seed_of(self.random_state)
            return randomized_spectrum(*problem, extra=extra, iterations=iterations, seed=seed)


class PCA(_Decomposition):
    """Principal components of a Dask array or DataFrame, with scikit-learn's signs and variances.

    Parameters
    ----------
    client : the `distributed.Client` to fit on. By default the current one, or else local threads.
    n_components : a number of components, a share of the variance between 0 and 1, or None for all.
    whiten : scale the output of `transform` to unit variance.
    svd_solver : "full" (also called "covariance_eigh" and "jacobi") is exact and reads the data once.
        "randomized" reads it `iterated_power + 2` times. "auto" picks it beyond 2,048 columns.
    iterated_power, n_oversamples, random_state : the randomized solver's iterations, spare directions
        and seed.

    Attributes
    ----------
    components_, explained_variance_, explained_variance_ratio_, singular_values_, mean_,
    noise_variance_, n_components_, n_samples_ : as in scikit-learn; arrays are NumPy, in float64.
    """

    _centred = True

    def __init__(
        self,
        n_components: float | None = None,
        *,
        client: Any = None,
        whiten: bool = False,
        svd_solver: str = "auto",
        iterated_power: int = 7,
        n_oversamples: int = 10,
        random_state: Any = None,
    ) -> None:
        self.n_components = n_components
        self.client = client
        self.whiten = whiten
        self.svd_solver = svd_solver
        self.iterated_power = iterated_power
        self.n_oversamples = n_oversamples
        self.random_state = random_state

    def _scale(self) -> np.ndarray:
        if not self.whiten:
            return super()._scale()
        # A component with no variance is left alone: dividing would blow its rounding errors up.
        deviation = np.sqrt(self.explained_variance_)
        return np.where(deviation > 1e-14 * deviation[0], deviation, 1.0)


class TruncatedSVD(_Decomposition):
    """The leading singular vectors of a Dask array or DataFrame: `PCA` without centring.

    The parameters and attributes are `PCA`'s, less `whiten` and a share for `n_components`. `mean_` is
    reported but not subtracted. Variances are divided by the row count, as scikit-learn's are here.
    """

    _centred = False

    def __init__(
        self,
        n_components: int | None = 2,
        *,
        client: Any = None,
        svd_solver: str = "auto",
        iterated_power: int = 7,
        n_oversamples: int = 10,
        random_state: Any = None,
    ) -> None:
        self.n_components = n_components
        self.client = client
        self.svd_solver = svd_solver
        self.iterated_power = iterated_power
        self.n_oversamples = n_oversamples
        self.random_state = random_state


def _affine(rows: Array, *, before: np.ndarray | None, matrix: np.ndarray, after: np.ndarray | None) -> Array:
    """(rows - before) @ matrix + after, in float64, a tile at a time."""
    xp = namespace(rows)
    before, after = (None if part is None else xp.asarray(part) for part in (before, after))
    matrix = xp.asarray(matrix)
    result = xp.empty((len(rows), matrix.shape[1]), rows.dtype)
    for span in tiles(rows):
        product = (rows[span] if before is None else rows[span] - before) @ matrix
        result[span] = product if after is None else product + after
    return result
