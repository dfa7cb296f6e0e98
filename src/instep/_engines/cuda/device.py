"""What a run needs to know about its CUDA device: its room, and what it can do."""

from time import perf_counter

import torch

from instep._engines.autograd.network import PRECISIONS, autocast_dtype


def has_room(device: str, size: int) -> bool:
    """Whether that many bytes of data would leave half of the free memory for the model's steps."""
    return 2 * size <= torch.cuda.mem_get_info(device)[0]


def gemm_rate(device: str, precision: str, size: int = 4096) -> float:
    """Floating-point operations a second in a large matrix product, in the run's working precision."""
    place = torch.device(device)
    dtype = autocast_dtype(place.type) if precision == "amp" else PRECISIONS[precision]
    # Constant values draw less power than real ones, and so run at a higher clock.
    matrix = torch.randn(size, size, generator=torch.Generator(place), device=place).to(dtype)
    best = float("inf")
    for _ in range(5):
        started = perf_counter()
        torch.mm(matrix, matrix)[0, 0].item()  # reading a value waits for the device
        best = min(best, perf_counter() - started)
    return 2 * size**3 / best
