"""One spelling for NumPy arrays and torch tensors, so that a forecast is written once for both.

Most of NumPy's spellings work on tensors too, as methods or through `library`. The others are here.
"""

import math
import sys
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

Tensor: TypeAlias = Any  # of either library


def library(x: Tensor) -> Any:
    return np if isinstance(x, np.ndarray) else sys.modules["torch"]


def is_traced(x: Tensor) -> bool:
    """Whether it is going into an ONNX graph, which cannot branch on values."""
    return library(x) is not np and library(x).jit.is_tracing()


def cast(x: Tensor, dtype: Any) -> Tensor:
    return x.astype(dtype, copy=False) if library(x) is np else x.to(dtype)


def near(values: Any, x: Tensor) -> Tensor:
    """In the library of `x`, and on its device."""
    if library(x) is np:
        return np.asarray(values)
    return library(x).as_tensor(values, device=x.device)


def like(values: Any, x: Tensor) -> Tensor:
    """As `near`, and of its dtype too."""
    if library(x) is np:
        return np.asarray(values, x.dtype)
    return values.to(x) if library(x).is_tensor(values) else x.new_tensor(values)


def copied(x: Tensor) -> Tensor:
    return x.copy() if library(x) is np else x.clone()


def contiguous(x: Tensor) -> Tensor:
    return np.ascontiguousarray(x) if library(x) is np else x.contiguous()


def flatten(x: Tensor, first: int, last: int = -1) -> Tensor:
    if library(x) is not np:
        return x.flatten(first, last)
    stop = last % x.ndim + 1
    return x.reshape(*x.shape[:first], math.prod(x.shape[first:stop]), *x.shape[stop:])


def unflatten(x: Tensor, axis: int, sizes: Sequence[int]) -> Tensor:
    if library(x) is not np:
        return x.unflatten(axis, tuple(sizes))
    return x.reshape(*x.shape[:axis], *sizes, *x.shape[axis + 1 :])


def permute(x: Tensor, *axes: int) -> Tensor:
    return x.transpose(axes) if library(x) is np else x.permute(axes)


def take(x: Tensor, places: Tensor, axis: int) -> Tensor:
    return x.take(places, axis) if library(x) is np else x.index_select(axis, near(places, x))


def repeated(x: Tensor, times: int) -> Tensor:
    """Each entry of the first axis, so many times in a row."""
    if times == 1:
        return x
    return (
        x.repeat(times, 0)
        if library(x) is np
        else x[:, None].expand(-1, times, *[-1] * (x.ndim - 1)).flatten(0, 1)
    )


def ascending(x: Tensor) -> Tensor:
    """Along the last axis."""
    return np.sort(x) if library(x) is np else x.sort(-1).values


def joined(*features: Tensor) -> Tensor:
    """Side by side, less those of a role that has no input: ONNX has no use for an empty tensor."""
    return library(features[0]).concatenate([some for some in features if some.shape[-1]], -1)


def dense(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias`, as one matrix product."""
    if library(x) is not np:
        return library(x).nn.functional.linear(x, weight, bias)
    product = (flatten(x, 0, -2) @ weight.T).reshape(*x.shape[:-1], len(weight))
    return product if bias is None else np.add(product, bias, out=product)


def product(x: Tensor, matrix: Tensor) -> Tensor:
    """`x @ matrix`. A large one goes to oneDNN, since torch's own leaves AVX-512 unused on AMD's CPUs."""
    xp = library(x)
    if (
        xp is np
        or is_traced(x)
        or x.dtype != xp.float32
        or not x.is_cpu
        or not xp.backends.mkldnn.is_available()
    ):
        return x @ matrix
    if matrix.shape[-2] < 192 or x.numel() // math.prod(matrix.shape[:-1]) < 48:
        return x @ matrix
    if matrix.ndim == 3:
        return xp.stack([product(*pair) for pair in zip(x, matrix, strict=True)])
    return dense(x.contiguous().to_mkldnn(), matrix.T.contiguous()).to_dense()


def softmax(x: Tensor) -> Tensor:
    """Along the first axis."""
    if library(x) is not np:
        return x.softmax(0)
    weights = np.exp(x - x.max(0))
    return weights / weights.sum(0)


def softplus(x: Tensor) -> Tensor:
    if library(x) is not np:
        return library(x).nn.functional.softplus(x)
    return np.maximum(x, 0) + np.log1p(np.exp(-abs(x)))
