"""A torch module's batch normalisation, when each rank sees only its share of a batch."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.nn.modules.batchnorm import _BatchNorm  # Users' own norms have no public base class.

from instep._ranks.world import World


class Norms:
    """The norms that train. Make it after `module.train()`, which may keep some of them frozen."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._norms = [part for part in module.modules() if isinstance(part, _BatchNorm) and part.training]

    def __bool__(self) -> bool:
        return bool(self._norms)

    @contextmanager
    def allowing_single_values(self) -> Iterator[None]:
        """One value for each channel has no statistics of its own, so the running ones normalise it."""
        paused = set[torch.nn.Module]()

        def pause(norm: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            values = next(iter((*args, *kwargs.values())))
            if norm.training and values.ndim > 1 and values.numel() == values.shape[1]:
                paused.add(norm)
                norm.training = False

        def resume(norm: torch.nn.Module, *_: Any) -> None:
            if norm in paused:
                paused.remove(norm)
                norm.training = True

        with ExitStack() as hooks:  # Hooks that stayed would be pickled with the fitted model.
            for norm in self._norms:
                hooks.enter_context(norm.register_forward_pre_hook(pause, with_kwargs=True))
                hooks.enter_context(norm.register_forward_hook(resume, always_call=True))
            yield

    def average(self, world: World, *, idle: bool = False) -> None:
        """Running statistics differ by rank. Each rank's count by the batches that the norm has seen."""
        tracked = [
            (buffer, 0.0 if idle else float(norm.num_batches_tracked or 0))
            for norm in self._norms
            for buffer in (norm.running_mean, norm.running_var)
            if buffer is not None
        ]
        if not tracked or world.size == 1:
            return
        terms = [torch.cat([buffer, buffer.new_ones(1)]) * seen for buffer, seen in tracked]
        sums = world.allreduce_(torch.cat(terms), name="running statistics")
        for (buffer, _), total in zip(tracked, sums.split(list(map(len, terms))), strict=True):
            if total[-1]:
                buffer.copy_(total[:-1] / total[-1])
