"""Train a Keras 3 model on a Spark DataFrame."""

from typing import Any

from instep._base.errors import InputError
from instep._base.extras import require
from instep.spark._driver.estimator import NetworkEstimator
from instep.spark._driver.model import NetworkModel
from instep.spark._driver.params import declare
from instep.spark._settings import Settings

__all__ = ["KerasEstimator", "KerasModel"]

_CUSTOM_OBJECTS = None, "The user's own activations and other functions that the model names."
_OBJECTS = "model loss_weights metrics callbacks checkpoint_callback custom_objects transformation_fn"


@declare(custom_objects=_CUSTOM_OBJECTS)
class KerasModel(NetworkModel):
    """A fitted Keras model, as a Spark ML model. `getModel()` gives it, and `getHistory()` its losses."""

    _framework = "keras"

    @staticmethod
    def _precision(model: Any) -> str:
        for module in ("tensorflow", "keras"):
            require(module, extra="tensorflow", purpose="instep.spark.keras")
        from instep.spark._learners.keras_network import precision_of

        return precision_of(model)


@declare(
    custom_objects=_CUSTOM_OBJECTS,
    checkpoint_callback=(None, "A ModelCheckpoint. With save_best_only, the fit returns its best epoch."),
)
class KerasEstimator(NetworkEstimator):
    """Fits a `keras.Model` in barrier tasks, and gives a `KerasModel`.

    It takes Horovod's parameters by name, and `global_batch_size`. `explainParams()` lists them.
    """

    _model_class = KerasModel

    def _objects(self, given: dict[str, Any], settings: Settings) -> dict[str, Any]:
        objects = {name: given[name] for name in _OBJECTS.split()}
        for name in ("optimizer", "loss"):
            objects[name] = given[name] or getattr(given["model"], name, None)
            if objects[name] is None:
                raise InputError(
                    f"{name} is not set. Give it to the estimator, or compile the model with one."
                )
        for name, holder in {"metrics": "_compile_metrics", "loss_weights": "_compile_loss"}.items():
            if objects[name] is None:  # Keras has no public way to read what `compile` was given.
                objects[name] = getattr(getattr(given["model"], holder, None), f"_user_{name}", None)
        chooser = given["checkpoint_callback"]
        if chooser is not None and not hasattr(chooser, "save_best_only"):
            raise InputError(f"checkpoint_callback is a {type(chooser).__name__}. Give a ModelCheckpoint.")
        return objects

    def _history(self, entries: list[dict[str, Any]]) -> dict[str, list[Any]]:
        """Keras's layout."""
        history: dict[str, list[Any]] = {}
        for entry in entries:
            for name, value in entry.items():
                if name not in ("epoch", "seconds", "train_seconds"):
                    history.setdefault("loss" if name == "train_loss" else name, []).append(value)
        return history
