"""What the fitted PyTorch and Keras models share."""

import hashlib
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
from pyspark.ml import Model
from pyspark.ml.functions import array_to_vector
from pyspark.sql import functions as F

from instep._base.errors import InputError
from instep.spark._driver.cluster import classic_session
from instep.spark._driver.frames import named, numeric
from instep.spark._driver.params import Declared, declare
from instep.spark._driver.persistence import Persistent
from instep.spark._executor.prediction import Predictor
from instep.spark._freezing import freeze
from instep.spark._settings import column_names, optional_count, shapes_for

_WHOLE = ("boolean", "tinyint", "smallint", "int", "bigint")


@declare(
    model=(None, "The trained network."),
    history=(None, "Losses and metrics by epoch."),
    ranks=(None, "Each rank's rows, memory, and seconds by phase."),
    feature_columns=(None, "A column for each of the model's inputs."),
    label_columns=(None, "A name for each of the model's outputs."),
    outputCols=(None, "The columns to add. The default is LABEL__output."),
    input_shapes=(None, "A shape for each input, with -1 for the rows."),
    batch_size=(1024, "The most rows that the model is given at once."),
    use_gpu=(True, "Use a GPU where there is one."),
    run_id=(None, "The fit's name in its store."),
    _metadata=(None, "The type of each output column."),
)
class NetworkModel(Declared, Model, Persistent):
    _framework: str

    def getOutputCols(self) -> list[str]:
        """The columns that `transform` adds. The default is LABEL__output."""
        return self.getOrDefault("outputCols") or [
            f"{label}__output" for label in self.getLabelColumns() or []
        ]

    @staticmethod
    def _precision(model: Any) -> str:
        raise NotImplementedError

    def _transform(self, dataset: Any) -> Any:
        classic_session(dataset.sparkSession)
        given = self._values()
        labels, features = (column_names(name, given[name]) for name in ("label_columns", "feature_columns"))
        names = column_names("outputCols", self.getOutputCols())
        if len(set(names)) != len(labels) or len(names) != len(labels):
            raise InputError(
                f"outputCols is {names}, and the model has {len(labels)} outputs. Name each once."
            )
        inputs = F.struct(*(numeric(dataset, name).alias(str(place)) for place, name in enumerate(features)))
        predictor = self._predictor(given, features)

        def predict(batches: Iterator[pa.Array]) -> Iterator[pa.Array]:
            return predictor(batches)

        schema = ", ".join(f"`{place}` array<double>" for place in range(len(labels)))
        scratch = f"{self.uid}_outputs"
        predicted = dataset.withColumn(scratch, F.arrow_udf(predict, schema)(inputs))
        outputs = [named(scratch)[str(place)] for place in range(len(labels))]
        kinds = (given["_metadata"] or {}).get("outputs") or _probed_kinds(predicted, outputs)
        columns = {name: _as(kind, output) for name, kind, output in zip(names, kinds, outputs, strict=True)}
        return predicted.withColumns(columns).drop(scratch)

    def _predictor(self, given: dict[str, Any], features: list[str]) -> Predictor:
        precision = self._precision(given["model"])
        model = freeze(given["model"], given.get("custom_objects"))
        shapes = shapes_for("input_shapes", given["input_shapes"], features)
        digest = hashlib.sha256(model.code + repr((features, shapes, given["use_gpu"])).encode())
        digest.update(model.tensors)
        batch_size = optional_count("batch_size", given["batch_size"]) or 1024
        return Predictor(
            self._framework,
            precision,
            model,
            digest.hexdigest(),
            features,
            shapes,
            batch_size,
            given["use_gpu"],
        )


def output_kind(label_type: Any, width: int) -> str:
    """One number for a scalar label takes the label's type, as in Horovod. All else is a vector."""
    kind = label_type.simpleString()
    if width > 1 or kind.startswith(("vector", "array", "struct")):
        return "vector"
    return kind if kind in (*_WHOLE, "float") else "double"


def _probed_kinds(predicted: Any, outputs: list[Any]) -> list[str]:
    """For a model that no estimator made, the first row tells."""
    widths = predicted.select(*map(F.size, outputs)).first() or [0] * len(outputs)
    return ["double" if width == 1 else "vector" for width in widths]


def _as(kind: str, output: Any) -> Any:
    if kind == "vector":
        return array_to_vector(output)
    return (F.bround(output[0]) if kind in _WHOLE else output[0]).cast(kind)
