"""From the settings of structural models to the matrices of a `Bank`."""

import numpy as np
from scipy.linalg import cholesky, lapack, toeplitz

from instep._base.workers import mapped
from instep._models.contract import ModelSpec
from instep._models.smoothing.bank import by_week, places_of_rows

# The range of each parameter, on a logarithmic scale. Variances are those of one step or one season.
RANGES = {
    "noise": (0.02, 1.0),
    "transient": (0.01, 10.0),
    "transient_rows": (1.0, 24.0),
    "level": (1e-4, 1.0),
    "slope": (1e-7, 0.1),
    "slope_rows": (3.0, 100.0),
    "drift": (1e-6, 0.3),
    "season": (0.03, 100.0),
    "season_change": (2e-3, 4.0),
    "season_memory": (1.5, 24.0),
    "sharpness": (0.3, 6.0),
    "long_season": (0.01, 30.0),
    "long_season_change": (1e-2, 4.0),
    "long_season_memory": (2.0, 24.0),
    "long_sharpness": (0.5, 30.0),
}
_NEGLIGIBLE = 1e-15  # products of smaller numbers are subnormal, and many times slower


def matrices(spec: ModelSpec, settings: np.ndarray) -> dict[str, np.ndarray]:
    """A model's `settings` are a share of each range, and last whether it takes logarithms."""
    places = places_of_rows(spec)
    count, rows = len(settings), int(places[-1]) + 1
    places = np.append(places, rows + np.arange(spec.horizon))
    times = np.append(-np.arange(len(places) - spec.horizon), 1 + np.arange(spec.horizon))
    shapes = {"whiten": (rows, rows), "log_spreads": (rows,), "extend": (rows, spec.horizon)}
    made = {name: np.empty((count, *shape), np.float32) for name, shape in shapes.items()}
    made["variances"] = np.empty((count, 1, spec.horizon), np.float32)

    def fill(model: int) -> None:
        ranges = zip(RANGES.items(), settings[model].tolist(), strict=False)
        own = {name: low * (high / low) ** share for (name, (low, high)), share in ranges}
        root = cholesky(_pooled(_covariance(spec, own, times), places), lower=True, check_finite=False)
        made["whiten"][model] = lapack.dtrtri(root[:rows, :rows], lower=True)[0].T
        made["log_spreads"][model] = np.log(root.diagonal()[:rows])
        made["extend"][model] = root[rows:, :rows].T
        made["variances"][model] = np.square(root[rows:, rows:]).sum(1)
        for values in made.values():
            values[model] *= np.abs(values[model]) > _NEGLIGIBLE

    list(mapped(fill, range(count)))
    return made | {"logged": (settings[:, -1] > 0.5).astype(np.float32)}


def _covariance(spec: ModelSpec, own: dict[str, float], times: np.ndarray) -> np.ndarray:
    """Of the rows at these `times`: 0, -1, -2 and so on, then the horizon's."""
    lag, rows = np.arange(len(times), dtype=float), len(times) - spec.horizon
    # Slow parts matter less from row to row where a season has many rows.
    slow = max(spec.season / 6, 1)
    kernel = own["noise"] * (lag == 0) + own["transient"] * np.exp(-lag / own["transient_rows"])
    kernel -= own["level"] / slow * lag / 2
    memory = own["slope_rows"] * slow
    kernel -= own["slope"] / slow**3 * memory**3 / 2 * (lag / memory + np.expm1(-lag / memory))
    for season, kind in zip([s for s in spec.seasons if s <= rows], ("", "long_"), strict=False):
        finer = max(season / 24, 1) ** 0.5 if not kind else 1 if by_week(spec) else season / spec.season
        shape = np.exp(-2 * (finer * own[f"{kind}sharpness"] * np.sin(np.pi * lag / season)) ** 2)
        change = own[f"{kind}season_change"] * np.exp(-lag / (own[f"{kind}season_memory"] * season))
        kernel += shape * own[f"{kind}season"] * slow * (1 + change)
    kernel += 100 * (kernel[0] - kernel.min())  # the level is unknown
    across = toeplitz(kernel[rows:], kernel[rows:0:-1])[:, ::-1]
    covariance = np.block([[toeplitz(kernel[:rows]), across.T], [across, toeplitz(kernel[: spec.horizon])]])
    covariance += np.outer(own["drift"] / slow**3 * times, times)
    return covariance


def _pooled(covariance: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Of the means of the rows that share a place."""
    _, firsts, sizes = np.unique(places, return_index=True, return_counts=True)
    for _ in range(2 * (len(firsts) < len(places))):
        covariance = np.add.reduceat(covariance, firsts, axis=1).T / sizes[:, None]
    return covariance
