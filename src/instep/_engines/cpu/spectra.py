"""A correlation along time as a product of spectra, in real matrices."""

from functools import lru_cache

import numpy as np
import torch


@lru_cache(maxsize=16)
def correlation_transforms(period: int, taps: int, dtype: torch.dtype) -> tuple[torch.Tensor, ...]:
    """Real matrices IN, TAPS and OUT such that OUT ((IN x) (TAPS w)) is a circular correlation.

    The period is even. At each frequency, x has the spectrum a + ib and the taps the conjugate spectrum
    c + id. Their product takes three real ones:
        (a + ib) (c + id) = (a + b) c - b (c + d) + i ((a + b) c + a (d - c))
    The lowest and highest frequencies are real, and take one.
    """
    angles = 2 * np.pi / period * (np.outer(np.arange(period // 2 + 1), np.arange(period)) % period)
    ends, cos, sin = np.cos(angles[[0, -1]]), np.cos(angles[1:-1]), np.sin(angles[1:-1])
    transform_in = np.vstack([ends, cos - sin, -sin, cos])
    transform_taps = np.vstack([ends, cos, cos + sin, sin - cos])[:, :taps]
    transform_out = np.vstack([ends, 2 * (cos - sin), -2 * cos, -2 * sin]).T / period
    return tuple(
        torch.tensor(m, dtype=dtype).contiguous() for m in (transform_in, transform_taps, transform_out)
    )
