"""Spark ML estimators for PyTorch and Keras, with Horovod's names, over Spark's own connections."""

from typing import TYPE_CHECKING, Any

from instep._base.extras import import_name, require

require("pyspark", extra="spark", purpose="instep.spark")

if TYPE_CHECKING:
    from instep.spark._driver.backend import SparkBackend, run
    from instep.spark._driver.forecasting import forecast
    from instep.spark._store import Store
    from instep.spark.keras import KerasEstimator, KerasModel
    from instep.spark.torch import TorchEstimator, TorchModel

__all__ = [
    "KerasEstimator",
    "KerasModel",
    "SparkBackend",
    "Store",
    "TorchEstimator",
    "TorchModel",
    "forecast",
    "run",
]

# Imported on first use, so that an executor loads neither Spark ML nor a framework that it does not need.
_HOMES = {
    "KerasEstimator": "keras",
    "KerasModel": "keras",
    "SparkBackend": "_driver.backend",
    "Store": "_store",
    "TorchEstimator": "torch",
    "TorchModel": "torch",
    "forecast": "_driver.forecasting",
    "run": "_driver.backend",
}


def __getattr__(name: str) -> Any:
    return import_name(__name__, _HOMES, name)


def __dir__() -> list[str]:
    return __all__
