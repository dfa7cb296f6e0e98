"""The parts of Horovod that instep lacks, and what to use in their place."""

from typing import NoReturn

_TRACE = "Use `instep run --profile`, which writes a trace for Perfetto."
_GRAPHS = "It belongs to TensorFlow 1. Use broadcast_variables, or BroadcastGlobalVariablesCallback."
_PARTIAL = "Use a plain tape, and pass the gradients that are shared to grouped_allreduce."
REMEDIES = {
    "elastic": "Use `instep run --max-restarts N`, and resume from a checkpoint.",
    "start_timeline": _TRACE,
    "stop_timeline": _TRACE,
    "BroadcastGlobalVariablesHook": _GRAPHS,
    "broadcast_global_variables": _GRAPHS,
    "broadcast_object_fn": "It belongs to TensorFlow 1. Use broadcast_object.",
    "PartialDistributedGradientTape": _PARTIAL,
    "PartialDistributedOptimizer": _PARTIAL,
    "register_local_source": _PARTIAL,
    "SyncBatchNormalization": "Use BatchNormalization, or SyncBatchNorm in PyTorch.",
    "BestModelCheckpoint": "Use keras.callbacks.ModelCheckpoint(save_best_only=True) on rank 0.",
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
