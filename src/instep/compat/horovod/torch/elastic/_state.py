"""The state of PyTorch training, with a handler for each kind of object in it."""

import copy
from typing import Any

import torch

from instep.compat.horovod._elastic import ObjectState
from instep.compat.horovod._objects import broadcast_object
from instep.compat.horovod.torch._state import broadcast_optimizer_state, broadcast_parameters
from instep.compat.horovod.torch.elastic._sampler import ElasticSampler


class StateHandler:
    """Saves, restores and synchronizes one attribute of a TorchState, which is `value`."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def set_value(self, value: Any) -> None:
        self.value = value
        self.save()

    def save(self) -> None:
        raise NotImplementedError

    def restore(self) -> None:
        raise NotImplementedError

    def sync(self) -> None:
        raise NotImplementedError


class SamplerStateHandler(StateHandler):
    """For anything that has a `state_dict`."""

    def __init__(self, value: Any) -> None:
        self.set_value(value)

    def save(self) -> None:
        self._saved = copy.deepcopy(self.value.state_dict())

    def restore(self) -> None:
        self.value.load_state_dict(copy.deepcopy(self._saved))  # An optimizer keeps the tensors it is given.

    def sync(self) -> None:
        self.value.load_state_dict(broadcast_object(self.value.state_dict()))


class ModelStateHandler(SamplerStateHandler):
    def sync(self) -> None:
        broadcast_parameters(self.value.state_dict(), root_rank=0)


class OptimizerStateHandler(SamplerStateHandler):
    def sync(self) -> None:
        broadcast_optimizer_state(self.value, root_rank=0)


_registry: list[tuple[Any, Any]] = [
    (torch.nn.Module, ModelStateHandler),
    (torch.optim.Optimizer, OptimizerStateHandler),
    (ElasticSampler, SamplerStateHandler),
    (torch.optim.lr_scheduler.LRScheduler, SamplerStateHandler),
    (torch.amp.GradScaler, SamplerStateHandler),
]


def get_handler_registry() -> list[tuple[Any, Any]]:
    """Pairs of a type and its StateHandler. The first that fits is used."""
    return _registry


def set_handler_registry(registry: list[tuple[Any, Any]]) -> None:
    _registry[:] = registry


class TorchState(ObjectState):
    """A model, an optimizer, and any more of those, samplers, schedulers and plain values, by keyword."""

    def __init__(self, model: Any = None, optimizer: Any = None, **kwargs: Any) -> None:
        handlers, plain = {}, {}
        for name, value in {"model": model, "optimizer": optimizer, **kwargs}.items():
            if handler := next((handler for kind, handler in _registry if isinstance(value, kind)), None):
                handlers[name], vars(self)[name] = handler(value), value
            else:
                plain[name] = value
        self._handlers: dict[str, StateHandler] = handlers
        super().__init__(**plain)

    def __setattr__(self, name: str, value: Any) -> None:
        if handler := vars(self).get("_handlers", {}).get(name):
            handler.set_value(value)
        super().__setattr__(name, value)

    def save(self) -> None:
        for handler in self._handlers.values():
            handler.save()
        super().save()

    def restore(self) -> None:
        for handler in self._handlers.values():
            handler.restore()
        super().restore()

    def sync(self) -> None:
        for handler in self._handlers.values():
            handler.sync()
        super().sync()

    def _live(self) -> dict[str, Any]:
        return super()._live() | {name: handler.value for name, handler in self._handlers.items()}
