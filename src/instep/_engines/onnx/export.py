"""Write a module as ONNX, checked against the module itself, and run such a file."""

import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from instep._base.errors import InputError, suggest
from instep._base.extras import require
from instep._base.files import check_format, replacing, writing
from instep._engines.onnx.graph import onnx_graph
from instep._models.solver import Array

logger = logging.getLogger(__name__)

FORMAT = 2
PRECISIONS = ("fp32", "fp16", "int8")
IO_TYPES = ("auto", "float32", "float64")
TOLERANCE = 1e-4  # of a column's spread, for fp32
_NOTABLE_ERROR = 0.05  # as a share of how far the forecast is from the last row
_MOST_ROUNDING = 10  # tolerances by which rounding the input to float32 may move the forecast
_WINDOWS_AT_ONCE = 256


class OnnxForecaster:
    """An exported file on ONNX Runtime: from its inputs by name to its outputs, in the user's units."""

    def __init__(self, path: Path | str, threads: int | None = None) -> None:
        runtime = require("onnxruntime", extra="onnx", purpose="The ONNX runtime")
        options = runtime.SessionOptions()
        options.intra_op_num_threads = threads or torch.get_num_threads()
        options.inter_op_num_threads = 1
        options.log_severity_level = 4
        self.path = Path(path)
        if not self.path.is_file():
            raise InputError(f"{path} does not exist. Write it with `instep export`.")
        try:
            self._session = runtime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
        except Exception as error:  # its exceptions have no base of their own
            raise InputError(f"ONNX Runtime cannot load {path}: {error}") from error
        self.metadata = json.loads(self._session.get_modelmeta().custom_metadata_map.get("instep", "{}"))
        check_format(self.path, self.metadata.get("format"), FORMAT)

    def __call__(self, inputs: Mapping[str, Any]) -> list[Array]:
        pieces = []
        for first in range(0, len(inputs["windows"]), _WINDOWS_AT_ONCE):
            some = {name: values[first : first + _WINDOWS_AT_ONCE] for name, values in inputs.items()}
            pieces.append(self._session.run(None, _typed(some, self.metadata["io"])))
        return [np.concatenate(outputs).astype(np.float64) for outputs in zip(*pieces, strict=True)]


def export_onnx(
    module: Any,
    oracle: torch.nn.Module,
    sample: Mapping[str, Array],
    scale: Array,
    path: Path,
    precision: str,
    io: str,
    metadata: Mapping[str, Any],
) -> dict[str, Any]:
    """Write `module` if the file then forecasts `sample` as `oracle` does, and say how closely.

    The module names its `outputs`. Errors are in units of each column's `scale`. `io` is the type of the
    inputs and outputs; "auto" is float32 unless that is too coarse for this model and data.
    """
    for setting, value, known in [("ONNX precision", precision, PRECISIONS), ("io type", io, IO_TYPES)]:
        if value not in known:
            raise InputError(f"There is no {setting} {value!r}. {suggest(value, known)}")
    onnx = require("onnx", extra="onnx", purpose="Export to ONNX")
    last = np.nan_to_num(sample["windows"][:, -1:, :, None])
    scale = scale[:, None]

    def forecast(io: str) -> Array:
        with torch.no_grad():
            return _side_by_side(
                oracle(*(torch.from_numpy(own).double() for own in _typed(sample, io).values()))
            )

    with np.errstate(over="ignore", invalid="ignore"):
        exact, from_float32 = forecast("float64"), forecast("float32")
        rounding = np.abs(from_float32 - exact)
        io = _choose_io(io, bool((rounding <= _MOST_ROUNDING * _allowed(exact, last, scale)).all()))
    graph = onnx_graph(module, _typed(sample, io), module.outputs, precision, metadata["model"])
    # A file with one input and one output is as the first format had it.
    version = 1 if len(sample) == len(module.outputs) == 1 else FORMAT
    graph.metadata_props.add(
        key="instep", value=json.dumps({**metadata, "io": io, "precision": precision, "format": version})
    )
    with writing(path), replacing(path) as scratch:
        onnx.save(graph, scratch, format="protobuf")
        expected = from_float32 if io == "float32" else exact
        errors = _check(scratch, f"{metadata['model']} in {precision}", sample, expected, last, scale)
    input_rounding = float((rounding / scale).max()) if io == "float32" else 0.0
    written = {"precision": precision, "io": io, "bytes": path.stat().st_size, "windows": len(last)}
    return written | errors | {"input_rounding_error": input_rounding, "inputs": list(sample)}


def _typed(inputs: Mapping[str, Any], io: str) -> dict[str, Any]:
    """Float32 has steps of two minutes at today's times."""
    return {
        name: np.ascontiguousarray(values, "float64" if name == "times" else io)
        for name, values in inputs.items()
    }


def _side_by_side(outputs: Any) -> Array:
    """(windows, horizon, columns, the forecast and any quantiles)."""
    return np.concatenate([np.asarray(own).reshape(*own.shape[:3], -1) for own in outputs], axis=-1)


def _allowed(expected: Array, last: Array, scale: Array) -> Array:
    """The tolerance, which grows for windows far outside the training range, or else float32's step."""
    reach = np.maximum(scale, np.abs(expected - last))
    return np.maximum(TOLERANCE * reach, np.spacing(np.abs(expected).astype(np.float32)))


def _choose_io(asked: str, float32_is_enough: bool) -> str:
    if float32_is_enough or asked == "float64":
        return "float32" if asked == "auto" else asked
    reason = "Rounding this data to float32 changes the model's forecast"
    if asked == "auto":
        logger.warning("%s, so the file's input and output are float64.", reason)
        return "float64"
    logger.warning("%s. Set io to float64 to avoid that.", reason)
    return asked


def _check(
    path: Path, what: str, sample: Mapping[str, Array], expected: Array, last: Array, scale: Array
) -> dict[str, float]:
    """Compare at two batch sizes, since a traced graph can have its example's size built in."""
    forecaster = OnnxForecaster(path)
    try:
        pieces = [
            {name: values[some] for name, values in sample.items()} for some in (slice(1), slice(1, None))
        ]
        found = np.concatenate(
            [_side_by_side(forecaster(piece)) for piece in pieces if len(piece["windows"])]
        )
    except Exception as error:
        raise InputError(f"{what} does not run on ONNX Runtime at every batch size: {error}") from error
    errors = np.abs(found - expected)
    rms, departure = (float(np.sqrt(np.mean((x / scale) ** 2))) for x in (errors, expected - last))
    if not (errors <= _allowed(expected, last, scale)).all():
        differs = f"differs from the model by {rms:.2g} of a column's spread (root mean square)"
        if forecaster.metadata["precision"] == "fp32":
            raise InputError(
                f"{what} differs from the model by up to {(errors / scale).max():.2g} of a column's spread, "
                "so nothing was written. A model must not branch on its input's values "
                "or size, or draw random numbers, when it predicts."
            )
        if not rms < departure:
            raise InputError(
                f"{what} {differs}, which is more than repeating the last row does ({departure:.2g}), "
                "so nothing was written. Use the precision fp32."
            )
        if rms > _NOTABLE_ERROR * departure:
            logger.warning("%s %s; repeating the last row differs by %.2g.", what, differs, departure)
    return {"max_error": float((errors / scale).max()), "rms_error": rms}
