"""Run a function of torch tensors on TensorFlow's, eagerly or as a node of a graph."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch

from instep._base.errors import InputError
from instep._base.extras import require

tf = require("tensorflow", extra="tensorflow", purpose="Horovod's API for TensorFlow")
F = TypeVar("F", bound=Callable[..., Any])


def as_written(function: F) -> F:
    """Keep AutoGraph from rewriting this, and what it calls."""
    return functools.wraps(function)(tf.autograph.experimental.do_not_convert(function))  # type: ignore[return-value]


def call(
    function: Callable[[list[torch.Tensor]], Sequence[torch.Tensor]],
    inputs: Sequence[Any],
    outputs: Sequence[tuple[Any, Any]],
) -> list[Any]:
    """`function` gets copies. `outputs` has each result's dtype and shape."""

    def on_arrays(arrays: list[Any]) -> list[Any]:
        return [to_numpy(result) for result in function([to_torch(array.copy()) for array in arrays])]

    return call_on_arrays(on_arrays, inputs, outputs)


def call_on_arrays(
    function: Callable[[list[Any]], list[Any]], inputs: Sequence[Any], outputs: Sequence[tuple[Any, Any]]
) -> list[Any]:
    """`function` gets NumPy arrays that it must not change.

    In a graph the node is stateful, so such nodes run in the order in which they were written.
    """
    for tensor in inputs:
        if not (tensor.dtype.is_numeric or tensor.dtype.is_bool):
            raise InputError(f"Collectives take numbers, not {tensor.dtype.name}. Use broadcast_object.")

    def on_arrays(*arrays: Any) -> list[Any]:
        return function(list(map(np.asarray, arrays)))

    if tf.executing_eagerly():
        return [tf.convert_to_tensor(array) for array in on_arrays(*inputs)]
    if tf.__internal__.get_enclosing_xla_context() is not None:
        raise InputError("Horovod's collectives cannot be compiled by XLA. Pass jit_compile=False.")
    dtypes = [dtype for dtype, _ in outputs]
    results = tf.numpy_function(
        (lambda *arrays: on_arrays(*arrays)[0]) if len(dtypes) == 1 else on_arrays,
        inputs,
        dtypes,
        name="horovod",
    )
    results = results if isinstance(results, list) else [results]
    for result, (_, shape) in zip(results, outputs, strict=True):
        result.set_shape(shape)
    return results


def like(tensor: Any) -> tuple[Any, Any]:
    return tensor.dtype, tensor.shape


def with_any_rows(tensor: Any) -> tuple[Any, Any]:
    return tensor.dtype, None if tensor.shape.rank is None else [None, *tensor.shape[1:]]


def to_torch(array: Any) -> torch.Tensor:
    if array.dtype.kind == "V":  # NumPy has no bfloat16 of its own.
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def to_numpy(tensor: torch.Tensor) -> Any:
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(tf.bfloat16.as_numpy_dtype)
    return tensor.numpy()
