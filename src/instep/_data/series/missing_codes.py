"""Numbers that stand for a missing value, such as -999 or 9999 far beyond the rest of their column."""

from collections.abc import Sequence

import numpy as np

_NINES = [10**digits - 10.0**-decimals for digits in range(2, 10) for decimals in range(5)]
_LOGGERS = [999.25, 6999, 7999, 8888, 9990, 99990, 9.99e8]
_INTEGERS = [limit / 10**decimals for limit in (32767, 32768, 65535) for decimals in range(3)]
_INTEGERS += [2**31 - 1, 2**31, 2**32 - 1]
_SIZES = np.array([round(size, 4) for size in (*_NINES, *_LOGGERS, *_INTEGERS)])
# As float32 holds them too, unless that makes a round number of them.
_SIZES = np.concatenate([_SIZES, _SIZES[_SIZES < 1e5].astype(np.float32)])
# The fill values of NetCDF, CMIP, GrADS and instruments, and the largest float32.
_FILLS = np.array(
    [1e20, 1e30, 1e31, 9.99e33, 1e34, 1e35, 1e36, 9.96921e36, 1e37, 9.9e37, 9.91e37, 1e38, 3.40282e38]
)


def may_be_code(numbers: np.ndarray) -> np.ndarray:
    sizes = np.abs(numbers)
    return np.isin(sizes, _SIZES) | np.isclose(sizes[..., None], _FILLS, rtol=1e-5).any(axis=-1)


def find_codes(column: np.ndarray, span: Sequence[float] = ()) -> list[float]:
    """The codes among these finite numbers. `span` is the least and most of real values seen before."""
    suspects: dict[float, int] = {}
    while len(column) and may_be_code(ends := np.array([column.min(), column.max()])).any():
        for end in set(ends[may_be_code(ends)].tolist()):
            suspects[end] = int(np.count_nonzero(column == end))
            column = column[column != end]
    real = [*span, *((column.min(), column.max()) if len(column) else ())]
    codes = []
    # From the inside out, since a suspect that proves real widens the range for those beyond it.
    for suspect in sorted(suspects, key=abs):
        if _stands_apart(suspect, suspects[suspect], real):
            codes.append(suspect)
        else:
            real.append(suspect)
    return sorted(codes)


def _stands_apart(suspect: float, count: int, real: list[float]) -> bool:
    if not real:
        return suspect < -100 or suspect >= 9999
    low, high = min(real), max(real)
    if suspect < 0 <= low:
        return True
    near = high if suspect > high else low
    if low <= suspect <= high or suspect / 2 < near < suspect or suspect < near < suspect / 2:
        return False
    if low == high and abs(suspect) < 100:
        return False  # a switch between two levels
    if all(f"{end:.7g}".endswith("9") and len(f"{end:.7g}") == len(f"{suspect:.7g}") for end in (low, high)):
        return False  # prices
    # One such value may be a real peak. The very same value again and again is not.
    return abs(suspect - near) > (0.5 if count >= 3 else 3) * (high - low)
