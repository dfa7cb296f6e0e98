"""Train a PyTorch module on a Spark DataFrame."""

from typing import Any

import torch

from instep._base.errors import InputError
from instep.spark._driver.estimator import NetworkEstimator
from instep.spark._driver.model import NetworkModel
from instep.spark._driver.params import declare
from instep.spark._learners.torch_network import precision_of
from instep.spark._settings import Settings, one_each

__all__ = ["TorchEstimator", "TorchModel"]

_CONSTRUCTORS = None, "Functions that make the losses on each rank, in place of loss."
_OBJECTS = "model optimizer loss loss_constructors loss_weights metrics callbacks transformation_fn"


@declare(
    optimizer=(None, "The optimizer, as training left it."),
    loss=(None, "The loss that it was trained with."),
    loss_constructors=_CONSTRUCTORS,
)
class TorchModel(NetworkModel):
    """A fitted module, as a Spark ML model. `getModel()` gives the module, and `getHistory()` its losses."""

    _framework = "torch"
    _precision = staticmethod(precision_of)


@declare(loss_constructors=_CONSTRUCTORS, train_minibatch_fn=(None, "Not supported: there is one loop."))
class TorchEstimator(NetworkEstimator):
    """Fits a `torch.nn.Module` in barrier tasks, and gives a `TorchModel`.

    It takes Horovod's parameters by name, and `global_batch_size`. `explainParams()` lists them.
    """

    _model_class = TorchModel

    def _objects(self, given: dict[str, Any], settings: Settings) -> dict[str, Any]:
        if given["train_minibatch_fn"]:
            raise InputError(
                "train_minibatch_fn is not supported. Put the change in the loss or the optimizer, "
                "or write the loop yourself under instep.spark.run."
            )
        if not isinstance(given["optimizer"], torch.optim.Optimizer):
            raise InputError(f"optimizer is {given['optimizer']!r}. Give a torch.optim optimizer.")
        chosen = [name for name in ("loss", "loss_constructors") if given[name] is not None]
        if len(chosen) != 1:
            raise InputError("Give either loss or loss_constructors.")
        for function in [
            *one_each(chosen[0], given[chosen[0]], settings.labels),
            *(given["callbacks"] or []),
        ]:
            if not callable(function):
                raise InputError(f"{function!r} cannot be called. Losses and callbacks must be functions.")
        dtypes = {str(weight.dtype) for weight in given["model"].parameters() if weight.requires_grad}
        if dtypes not in ({"torch.float32"}, {"torch.float64"}):
            raise InputError(
                f"The model's trainable weights are {' and '.join(sorted(dtypes)) or 'none'}. It needs some, "
                "all float32 or all float64. For lower precision, use torch.autocast in its forward."
            )
        metrics = given["metrics"]
        return {name: given[name] for name in _OBJECTS.split()} | {
            "metrics": [metrics] if callable(metrics) else metrics
        }

    def _history(self, entries: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Horovod's layout."""
        history = []
        for entry in entries:
            record = {"epoch": entry["epoch"] - 1, "train": _scores(entry, "train_loss", "")}
            if "val_loss" in entry:
                record["validation"] = _scores(entry, "val_loss", "val_")
            history.append(record)
        return history


def _scores(entry: dict[str, Any], loss: str, prefix: str) -> dict[str, Any]:
    groups: dict[str, dict[str, float]] = {}
    for key, value in entry.items():
        if key.startswith(f"{prefix}group_"):
            name = key.removeprefix(prefix)
            groups.setdefault(name.split("_")[1], {})[name] = value
    return {"loss": entry[loss], "all_metrics": list(groups.values())}
