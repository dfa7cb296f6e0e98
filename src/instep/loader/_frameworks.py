"""NumPy batches as a framework's arrays. Types that it lacks stay NumPy arrays."""

from collections.abc import Callable, Iterator
from importlib import import_module
from typing import Any

import numpy as np

from instep._base.errors import InputError, suggest
from instep._base.extras import require

Batches = Iterator[tuple[Any, ...]]
Converter = Callable[[Batches, list[str]], Batches]

_NUMERIC = "biuf"


def converter(framework: str, device: Any) -> Converter:
    makers = {"numpy": _numpy, "torch": _torch, "tensorflow": _tensorflow, "jax": _jax}
    if framework not in makers:
        raise InputError(f"There is no framework {framework!r}. {suggest(str(framework), makers)}")
    return makers[framework](device)


def _numpy(device: Any) -> Converter:
    if device not in (None, "cpu"):
        raise InputError(
            f"NumPy arrays cannot be on device {device!r}. Give framework='torch', 'tensorflow' or 'jax'."
        )
    return lambda batches, keys: batches


def _torch(device: Any) -> Converter:
    import torch

    try:
        place = torch.device("cuda", device) if isinstance(device, int) else torch.device(device or "cpu")
    except (RuntimeError, TypeError) as error:
        raise InputError(f"device={device!r} is not a torch device: {error}") from error
    if place.type == "cuda":
        if (place.index or 0) >= torch.cuda.device_count():
            raise _no_device(device, f"torch sees {torch.cuda.device_count()} CUDA devices")
        from instep.loader._cuda import prefetched

        return lambda batches, keys: prefetched(batches, place)

    tensor = torch.from_numpy if place.type == "cpu" else lambda array: torch.from_numpy(array).to(place)
    return lambda batches, keys: (
        tuple([tensor(array) if array.dtype.kind in _NUMERIC else array for array in batch])
        for batch in batches
    )


def _tensorflow(device: Any) -> Converter:
    tf = require("tensorflow", extra="tensorflow", purpose="framework='tensorflow'")
    kind, number = _kind_and_number(device)
    if number >= (count := len(tf.config.list_logical_devices(kind.upper()))):
        raise _no_device(device, f"TensorFlow sees {count} of that kind")

    def tensor(array: Any) -> Any:
        if array.dtype.kind == "O":
            return tf.constant(np.where(np.equal(array, np.array(None)), "", array), tf.string)
        if array.dtype.kind not in _NUMERIC:
            return tf.convert_to_tensor(array.view(np.int64))
        if device is None:
            return tf.convert_to_tensor(array)
        with tf.device(f"/{kind.upper()}:{number}"):
            return tf.identity(array)

    return lambda batches, keys: (tuple(map(tensor, batch)) for batch in batches)


def _jax(device: Any) -> Converter:
    try:
        jax = import_module("jax")
    except ModuleNotFoundError as error:
        raise InputError("framework='jax' needs the package jax. Install it with: pip install jax") from error
    if isinstance(device, str | int):
        kind, number = _kind_and_number(device)
        try:
            device = jax.local_devices(backend=kind)[number]
        except (RuntimeError, IndexError) as error:
            raise _no_device(device, f"JAX sees {jax.local_devices()}") from error

    def convert(batch: tuple[Any, ...], keys: list[str]) -> tuple[Any, ...]:
        for key, array in zip(keys, batch, strict=True):
            wide = array.dtype.kind in "iu" and array.itemsize == 8 and not jax.config.jax_enable_x64
            if wide and (array.astype(f"{array.dtype.kind}4") != array).any():
                raise InputError(
                    f"Column {key!r} has integers beyond 32 bits, which JAX would cut short. "
                    "Call jax.config.update('jax_enable_x64', True), or leave the column out."
                )
        placed = iter(jax.device_put([array for array in batch if array.dtype.kind in _NUMERIC], device))
        return tuple(next(placed) if array.dtype.kind in _NUMERIC else array for array in batch)

    return lambda batches, keys: (convert(batch, keys) for batch in batches)


def _kind_and_number(device: Any) -> tuple[str, int]:
    if isinstance(device, int):
        return "gpu", device
    kind, _, number = str(device or "cpu").lower().removeprefix("/").removeprefix("device:").partition(":")
    if not (number or "0").isdecimal():
        raise InputError(
            f"device={device!r} is not understood. Give 'cpu', 'cuda', 'cuda:1' or a GPU's number."
        )
    return "gpu" if kind == "cuda" else kind, int(number or 0)


def _no_device(device: Any, seen: str) -> InputError:
    return InputError(f"There is no device {device!r}: {seen}. Choose one that exists, or leave device out.")
