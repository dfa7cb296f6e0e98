"""Carry a tensor, an array or a number through a collective, and hand back the same kind."""

import sys
from typing import Any

from instep._base.errors import InputError

_REDUCIBLE = ("float32", "float64", "int32", "int64")


def is_tensor(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def dtype_name(buffer: Any) -> str:
    return str(buffer.dtype).removeprefix("torch.")


def describe(buffer: Any) -> str:
    return f"{dtype_name(buffer)}{list(buffer.shape)}"


def copy_of(value: Any, name: str) -> Any:
    """A contiguous tensor or array that a backend may overwrite."""
    if is_tensor(value):
        dense = value.detach().to_dense().resolve_conj()
        return dense.clone(memory_format=sys.modules["torch"].contiguous_format)
    import numpy as np

    try:
        array = np.array(value, order="C")
    except ValueError:
        array = np.array(None)
    if array.dtype.kind not in "biufc":
        raise InputError(
            f'The collective "{name}" takes a tensor, an array or a number, and was given '
            f"{type(value).__name__} ({array.dtype}). For text, lists and dicts use gather_values."
        )
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def like(original: Any, buffer: Any) -> Any:
    if is_tensor(original) or buffer.ndim or type(original).__name__ == "ndarray":
        return buffer
    return buffer.item() if type(original) in (bool, int, float, complex) else buffer[()]


def cast(buffer: Any, dtype: str) -> Any:
    return (
        buffer.to(getattr(sys.modules["torch"], dtype))
        if is_tensor(buffer)
        else buffer.astype(dtype, copy=False)
    )


def reduction_dtypes(buffer: Any, op: str, name: str) -> tuple[str, str]:
    """The dtype to reduce in, which every backend has, and that of the result."""
    dtype = dtype_name(buffer)
    if "complex" in dtype:
        if op not in ("sum", "mean"):
            raise InputError(
                f'The collective "{name}" cannot take the {op} of complex values. Use sum or mean.'
            )
        return dtype, dtype
    if "float" in dtype:
        return dtype if dtype in _REDUCIBLE else "float64" if dtype == "float128" else "float32", dtype
    if op == "mean":
        return "float64", "float64"
    return dtype if dtype in _REDUCIBLE else "int64", "int64" if (dtype, op) == ("bool", "sum") else dtype


def as_real(buffer: Any) -> Any:
    """A flat view in which a complex number is two real ones."""
    flat = buffer.reshape(-1)
    return flat.view(flat.real.dtype) if "complex" in dtype_name(buffer) else flat


def as_bytes(buffer: Any) -> Any:
    return buffer.reshape(-1).view(sys.modules["torch"].uint8 if is_tensor(buffer) else "uint8")


def zeros_like(buffer: Any, shape: tuple[int, ...]) -> Any:
    if is_tensor(buffer):
        return buffer.new_zeros(shape)
    import numpy as np

    return np.zeros(shape, buffer.dtype)
