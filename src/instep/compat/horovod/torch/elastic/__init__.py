"""`horovod.torch.elastic`: training that outlives a lost rank."""

from instep.compat.horovod._elastic import ObjectState, State, run
from instep.compat.horovod.torch.elastic._sampler import ElasticSampler
from instep.compat.horovod.torch.elastic._state import (
    ModelStateHandler,
    OptimizerStateHandler,
    SamplerStateHandler,
    StateHandler,
    TorchState,
    get_handler_registry,
    set_handler_registry,
)

__all__ = [
    "ElasticSampler",
    "ModelStateHandler",
    "ObjectState",
    "OptimizerStateHandler",
    "SamplerStateHandler",
    "State",
    "StateHandler",
    "TorchState",
    "get_handler_registry",
    "run",
    "set_handler_registry",
]
