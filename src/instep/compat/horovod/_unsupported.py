"""The parts of Horovod that instep lacks, and what to use in their place."""

from typing import NoReturn

_GRAPHS = "It belongs to TensorFlow 1. Use broadcast_variables, or BroadcastGlobalVariablesCallback."
_PARTIAL = "Use a plain tape, and pass the gradients that are shared to grouped_allreduce."
REMEDIES = {
    "BroadcastGlobalVariablesHook": _GRAPHS,
    "broadcast_global_variables": _GRAPHS,
    "broadcast_object_fn": "It belongs to TensorFlow 1. Use broadcast_object.",
    "PartialDistributedGradientTape": _PARTIAL,
    "PartialDistributedOptimizer": _PARTIAL,
    "register_local_source": _PARTIAL,
    "data": "Use instep.loader.Loader.",
    "mxnet": "Use PyTorch or TensorFlow.",
    "ray": "Start the ranks with `instep run` or instep.spark.run.",
    "runner": "Use `instep run`, or instep.launch.",
    "lightning": "Use TorchEstimator.",
}


def refusal(path: str) -> str:
    remedy = next((REMEDIES[part] for part in path.split(".") if part in REMEDIES), "")
    return f"instep does not support {path}. {remedy or 'See the page From Horovod in its manual.'}"


def missing(module: str, name: str) -> NoReturn:
    """A module's `__getattr__`."""
    if name in REMEDIES:
        raise AttributeError(refusal(f"{module.removeprefix('instep.compat.')}.{name}"))
    raise AttributeError(f"module {module!r} has no attribute {name!r}")
