"""What computes a stored run's forecasts."""

import sys

import numpy as np

from instep._base.errors import InputError, suggest
from instep._forecast.serve.trained import TrainedModel
from instep._models.contract import Predict, Windows

RUNTIMES = {"torch": None, "onnx": "fp32", "onnx-fp16": "fp16", "onnx-int8": "int8"}
_MANY_CELLS = 1 << 20  # of windows. From here on, torch's engines repay being built


def on_runtime(model: TrainedModel, runtime: str) -> Predict:
    """From windows to forecasts, both as torch's tensors in the table's units."""
    if runtime not in RUNTIMES:
        raise InputError(f"there is no runtime {runtime!r}. {suggest(runtime, RUNTIMES)}")
    if (precision := RUNTIMES[runtime]) is None:
        return model.forecaster.predict
    if runtime not in model.runtimes:
        from instep._forecast.serve.export import on_onnx_runtime

        model.runtimes[runtime] = on_onnx_runtime(model, precision)
    return model.runtimes[runtime]


def for_arrays(model: TrainedModel, runtime: str, cells: int) -> Predict:
    """The same on NumPy's arrays. `auto` imports torch only for a model that has no other form."""
    if runtime == "auto" and model.has_formulas and (cells < _MANY_CELLS or "torch" not in sys.modules):
        return model.in_numpy.predict
    predict = on_runtime(model, "torch" if runtime == "auto" else runtime)

    import torch

    def through_torch(inputs: Windows) -> np.ndarray:
        rows, starts = torch.from_numpy(inputs.rows), torch.from_numpy(inputs.starts)
        beside = {name: torch.from_numpy(values) for name, values in inputs.beside.items()}
        return predict(Windows(rows, starts, inputs.length, beside)).numpy()

    return through_torch
