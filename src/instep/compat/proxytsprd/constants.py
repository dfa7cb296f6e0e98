"""What ProxyTSPRD fixes in advance: its scales, and how many series each part gets."""

import logging
import math

import numpy as np

from instep._base.errors import InputError

logger = logging.getLogger(__name__)

# (centre, spread) of each half of the columns: frequency and voltage; temperature and pressure.
_SCALINGS = {"grid": ((60, 1 / (2 * math.pi)), (1, 0.1)), "climate": ((10, 12), (1015, 8))}


def fixed_scaling(name: str, kind: str, features: int, columns: int, source: str) -> np.ndarray:
    """Each column's centre, and each one's spread."""
    if kind != name or features != 2:
        raise InputError(
            f"--scaling {name} holds constants for all columns of {name} data, and {source} is "
            f"{kind} data with {columns} columns. Use --scaling standard."
        )
    return np.repeat(np.array(_SCALINGS[name], np.float64), columns // 2, 0).T


def fitted_counts(counts: tuple[float, ...], have: int, source: str) -> tuple[float, ...]:
    wanted = int(sum(counts))
    if have >= wanted:
        return counts
    val, test = (max(1, round(count * have / wanted)) if count else 0 for count in counts[1:])
    if val + test >= have:
        raise InputError(
            f"the config divides {wanted} series, and {source} has {have}. Give more data, "
            "or --split-by time."
        )
    fitted = have - val - test, val, test
    logger.warning(
        "The config divides %d series, and %s has %d: taking %d to train, %d to validate and %d to test.",
        *(wanted, source, have, *fitted),
    )
    return fitted
