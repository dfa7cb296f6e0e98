"""A run's safetensors files, each with a format version."""

from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open

from instep._base.errors import InputError
from instep._base.files import check_format, replacing

FORMAT = 1


def write_tensors(path: Path, tensors: Mapping[str, torch.Tensor]) -> None:
    own = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    # One metadata entry only: several are written in a random order, and --exact promises the same bytes.
    content = safetensors.torch.save(own, metadata={"instep_format": str(FORMAT)})
    with replacing(path) as scratch:
        scratch.write_bytes(content)


def read_tensors(path: Path) -> dict[str, torch.Tensor]:
    try:
        with safe_open(path, framework="pt") as file:
            version = (file.metadata() or {}).get("instep_format", str(FORMAT))
            check_format(path, int(version) if version.isdigit() else None, FORMAT)
            return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (it is no dict)
    except (OSError, SafetensorError) as error:
        raise InputError(f"{path} cannot be read: {error}. Copy the run's folder again, whole.") from error
