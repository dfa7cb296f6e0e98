"""A run's safetensors files, each with a format version."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError, safe_open

from instep._base.errors import InputError
from instep._base.files import check_format, replacing

FORMAT = 1


def write_tensors(path: Path, tensors: Mapping[str, Any]) -> None:
    """Of torch tensors or NumPy arrays."""
    # One metadata entry only: several are written in a random order, and `exact` promises the same bytes.
    metadata = {"instep_format": str(FORMAT)}
    if all(isinstance(tensor, np.ndarray) for tensor in tensors.values()):
        content = safetensors.numpy.save({n: np.array(a, order="C") for n, a in tensors.items()}, metadata)
    else:
        import torch
        from safetensors.torch import save

        content = save(
            {name: torch.as_tensor(t).detach().cpu().contiguous().clone() for name, t in tensors.items()},
            metadata,
        )
    with replacing(path) as scratch:
        scratch.write_bytes(content)


def read_tensors(path: Path, framework: Literal["pt", "numpy"] = "pt") -> dict[str, Any]:
    """As torch tensors, or NumPy arrays."""
    try:
        with safe_open(path, framework=framework) as file:
            version = (file.metadata() or {}).get("instep_format", str(FORMAT))
            check_format(path, int(version) if version.isdigit() else None, FORMAT)
            return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (it is no dict)
    except (OSError, SafetensorError) as error:
        raise InputError(f"{path} cannot be read: {error}. Copy the run's folder again, whole.") from error


def grouped(groups: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    return {f"{group}/{name}": value for group, own in groups.items() for name, value in own.items()}


def group_of(tensors: Mapping[str, Any], group: str) -> dict[str, Any]:
    return {name[len(group) + 1 :]: value for name, value in tensors.items() if name.startswith(f"{group}/")}
