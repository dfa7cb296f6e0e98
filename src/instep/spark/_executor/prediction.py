"""Apply a fitted model to Arrow batches, on an executor."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyspark import TaskContext

from instep._base.errors import InputError
from instep._base.lru_cache import LruCache
from instep._ranks.world import Placement, devices
from instep.spark._columns import decode
from instep.spark._executor.task import device_of
from instep.spark._freezing import Frozen
from instep.spark._learners.feed import shaped
from instep.spark._settings import Shapes

# Spark keeps the process from one task to the next. A pipeline holds several models, a tuning run hundreds.
MODELS: LruCache[Any] = LruCache(4)


@dataclass(frozen=True)
class Predictor:
    framework: str
    precision: str
    model: Frozen
    digest: str  # of the model and these settings
    features: list[str]
    input_shapes: Shapes
    batch_size: int
    use_gpu: bool

    def __call__(self, batches: Iterator[pa.StructArray]) -> Iterator[pa.StructArray]:
        """From a struct of the features to a struct of the outputs, each an array of doubles."""
        for batch in batches:
            network = MODELS.get(self.digest, self._load)
            pieces = []
            for start in range(0, len(batch), self.batch_size):
                # Decoded a piece at a time, the rows are still in the cache when the model reads them.
                columns = zip(self.features, batch.slice(start, self.batch_size).flatten(), strict=True)
                arrays = {name: decode(name, column, self.precision)[:] for name, column in columns}
                features = shaped(arrays, self.features, self.input_shapes, "input_shapes")
                pieces.append([_by_row(output, len(features[0])) for output in network.predict(features)])
            outputs = [_as_lists(np.concatenate(parts)) for parts in zip(*pieces, strict=True)]
            yield pa.StructArray.from_arrays(outputs, [str(place) for place in range(len(outputs))])

    def _load(self) -> Any:
        context = TaskContext.get()
        device = devices.choose("auto", device_of(context, self.use_gpu), Placement(0, 1))[1]
        if self.framework == "torch":
            from instep.spark._learners.torch_network import TorchNetwork

            return TorchNetwork(self.model.thaw(), device, bool(self.input_shapes))
        from instep._engines.keras import setup as keras_setup

        keras_setup.load(context.cpus(), "KerasModel")
        from instep.spark._learners.keras_network import KerasNetwork

        return KerasNetwork(self.model.thaw(), device, bool(self.input_shapes), self.features)


def _by_row(output: NDArray[Any], rows: int) -> NDArray[Any]:
    if output.size % rows:
        raise InputError(
            f"The model gives the shape {list(output.shape)} for {rows} rows. Keep the rows apart."
        )
    return output.reshape(rows, -1)


def _as_lists(output: NDArray[np.float64]) -> pa.ListArray:
    return pa.ListArray.from_arrays(
        np.arange(len(output) + 1, dtype=np.int32) * output.shape[1], output.ravel()
    )
