"""What computes a stored run's forecasts."""

from instep._base.errors import InputError, suggest
from instep._forecast.evaluate.scoring import Predict
from instep._forecast.serve.trained import TrainedModel

RUNTIMES = {"torch": None, "onnx": "fp32", "onnx-fp16": "fp16", "onnx-int8": "int8"}


def on_runtime(model: TrainedModel, runtime: str) -> Predict:
    """From windows to forecasts, both in the table's units."""
    if runtime not in RUNTIMES:
        raise InputError(f"there is no runtime {runtime!r}. {suggest(runtime, RUNTIMES)}")
    if (precision := RUNTIMES[runtime]) is None:
        return model.forecaster.predict
    if runtime not in model.runtimes:
        from instep._forecast.serve.export import on_onnx_runtime

        model.runtimes[runtime] = on_onnx_runtime(model, precision)
    return model.runtimes[runtime]
