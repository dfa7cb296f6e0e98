"""Settle the backend, and give each local rank its own device."""

import os
import socket
from typing import Any

from instep._base.errors import InputError, suggest
from instep._base.spelling import setting
from instep._ranks.accounting.meters import gpu_name
from instep._ranks.collectives.transport import BACKENDS
from instep._ranks.world.environment import Placement


def check_request(backend: str, device: str, threads: int | None) -> None:
    if backend not in BACKENDS:
        raise InputError(f"There is no backend {backend!r}. {suggest(str(backend), BACKENDS)}")
    if device not in ("auto", "cpu", "cuda") and not (device[:5] == "cuda:" and device[5:].isdigit()):
        raise InputError(f"There is no device {device!r}. Choose auto, cpu, cuda or cuda:N.")
    if threads is not None and (not isinstance(threads, int) or threads < 1):
        raise InputError(f"threads is {threads!r}. Give a whole number from 1.")


def choose(backend: str, device: str, place: Placement) -> tuple[str, str]:
    """The backend and device, with the latter resolved. An `auto` backend is settled by all ranks."""
    if device == "cpu":
        if backend == "nccl":
            raise InputError(
                "The nccl backend needs GPUs. "
                f"Add {setting('device', 'cuda')}, or choose {setting('backend', 'gloo')}."
            )
        return backend, device
    import torch

    if not torch.cuda.is_available():
        if device == "auto":
            return choose(backend, "cpu", place)
        raise InputError(
            f"The device is {device}, but torch {torch.__version__} finds no CUDA device here. "
            f"Check nvidia-smi and CUDA_VISIBLE_DEVICES, or choose {setting('device', 'cpu')}."
        )
    count = torch.cuda.device_count()
    index = int(device[5:]) if device.startswith("cuda:") else place.local_rank % count
    if index >= count:
        raise InputError(f"The device is {device}, but this rank sees {count}, numbered from 0.")
    torch.cuda.set_device(index)
    return backend, f"cuda:{index}"


def choose_gpu_backend(backend: str, gpus: list[bytes]) -> str:
    """`gpus` has each rank's device identifier. NCCL refuses two ranks on one device."""
    import torch.distributed as dist

    usable = len(set(gpus)) == len(gpus) and dist.is_nccl_available()
    if backend == "nccl" and not usable:
        raise InputError(
            f"The nccl backend needs a torch built with NCCL and a GPU for each rank, and {len(gpus)} ranks "
            f"have {len(set(gpus))}. Start fewer ranks, or choose {setting('backend', 'gloo')}."
        )
    return "nccl" if usable else "gloo"


def gpu_identifier(device: str) -> bytes:
    name = gpu_name(device)
    return (f"{socket.gethostname()} {name}" if name.isdigit() else name).encode()


def nvtx(device: str) -> Any:
    """torch's NVTX module, where a profiler could be listening: phases then show as ranges in Nsight."""
    if device == "cpu" or os.environ.get("INSTEP_NVTX") == "0":
        return None
    import torch

    return torch.cuda.nvtx
