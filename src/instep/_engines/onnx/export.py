"""Write a model as ONNX, checked against the model itself, and run such a file."""

import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from instep._base.errors import InputError, suggest
from instep._base.extras import require
from instep._base.files import check_format, replacing
from instep._engines.build import build
from instep._engines.onnx.graph import onnx_graph
from instep._models.contract import ModelSpec, Predictor, Windows
from instep._models.solver import Array, SolvedModel

logger = logging.getLogger(__name__)

FORMAT = 1
PRECISIONS = ("fp32", "fp16", "int8")
IO_TYPES = ("auto", "float32", "float64")
TOLERANCE = 1e-4  # of a column's spread, for fp32
_NOTABLE_ERROR = 0.05  # as a share of how far the forecast is from the last row
_MOST_ROUNDING = 10  # tolerances by which rounding the input to float32 may move the forecast
_WINDOWS_AT_ONCE = 256


class OnnxForecaster:
    """An exported file on ONNX Runtime: (windows, lookback, columns) to forecasts, in the user's units."""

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
        self._input = self._session.get_inputs()[0]

    def __call__(self, windows: ArrayLike) -> Array:
        windows = np.asarray(windows)
        if list(windows.shape[1:]) != self._input.shape[1:]:
            lookback, columns = self._input.shape[1:]
            raise InputError(
                f"{self.path} takes (windows, {lookback}, {columns}), and was given {windows.shape}."
            )
        forecasts = np.empty((len(windows), self.metadata["horizon"], windows.shape[2]))
        for first in range(0, len(windows), _WINDOWS_AT_ONCE):
            some = slice(first, first + _WINDOWS_AT_ONCE)
            feed = {self._input.name: np.ascontiguousarray(windows[some], dtype=self.metadata["io"])}
            forecasts[some] = self._session.run(None, feed)[0]
        return forecasts


def export_onnx(
    model: Predictor,
    spec: ModelSpec,
    mean: Array,
    scale: Array,
    path: Path | str,
    precision: str,
    sample: Array,
    *,
    io: str = "auto",
    metadata: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Write the file if it forecasts the windows of `sample` as the model does, and say how closely.

    Errors are in units of each column's `scale`. `io` is the type of the input and the output; "auto" is
    float32 unless that is too coarse for this model and data. `metadata` is stored in the file, as JSON.
    """
    for setting, value, known in [("ONNX precision", precision, PRECISIONS), ("io type", io, IO_TYPES)]:
        if value not in known:
            raise InputError(f"There is no {setting} {value!r}. {suggest(value, known)}")
    onnx = require("onnx", extra="onnx", purpose="Export to ONNX")
    path, oracle = Path(path), _at_full_precision(model, spec)
    exact = _forecast(oracle, mean, scale, sample)
    with np.errstate(over="ignore", invalid="ignore"):
        from_float32 = _forecast(oracle, mean, scale, sample.astype(np.float32))
        rounding = np.abs(from_float32 - exact)
        io = _choose_io(io, bool((rounding <= _MOST_ROUNDING * _allowed(exact, sample, scale)).all()))
    expected = from_float32 if io == "float32" else exact
    graph = onnx_graph(model, spec, mean, scale, precision, io)
    described = {"model": spec.name, "lookback": spec.lookback, "horizon": spec.horizon, "io": io}
    stored = {**(metadata or {}), **described, "precision": precision, "format": FORMAT}
    graph.metadata_props.add(key="instep", value=json.dumps(stored))
    try:
        with replacing(path) as scratch:
            onnx.save(graph, scratch, format="protobuf")
            errors = _check(scratch, f"{spec.name} in {precision}", sample.astype(io), expected, scale)
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}.") from error
    input_rounding = float((rounding / scale).max()) if io == "float32" else 0.0
    written = {"precision": precision, "io": io, "bytes": path.stat().st_size, "windows": len(sample)}
    return written | errors | {"input_rounding_error": input_rounding}


def _at_full_precision(model: Predictor, spec: ModelSpec) -> Predictor:
    """The master weights, free of the rounding of the precision that they were trained in."""
    if isinstance(model, SolvedModel):
        return model
    oracle = build(spec)
    oracle.load_state(model.state())
    return oracle


def _forecast(model: Predictor, mean: Array, scale: Array, windows: Any) -> Array:
    count, lookback, columns = windows.shape
    rows = torch.from_numpy(((windows - mean) / scale).reshape(-1, columns))
    rows = rows if isinstance(model, SolvedModel) else rows.float()
    return model.predict(Windows(rows, torch.arange(count) * lookback, lookback)).numpy() * scale + mean


def _allowed(expected: Array, windows: Any, scale: Array) -> Array:
    """The tolerance, which grows for windows far outside the training range, or else float32's step."""
    reach = np.maximum(scale, np.abs(expected - windows[:, -1:]))
    return np.maximum(TOLERANCE * reach, np.spacing(np.abs(expected).astype(np.float32)))


def _choose_io(asked: str, float32_is_enough: bool) -> str:
    if float32_is_enough or asked == "float64":
        return "float32" if asked == "auto" else asked
    reason = "Rounding this data to float32 changes the model's forecast"
    if asked == "auto":
        logger.warning("%s, so the file's input and output are float64.", reason)
        return "float64"
    logger.warning("%s. Use --io float64 to avoid that.", reason)
    return asked


def _check(path: Path, what: str, windows: Any, expected: Array, scale: Array) -> dict[str, float]:
    """Compare at two batch sizes, since a traced graph can have its example's size built in."""
    forecaster = OnnxForecaster(path)
    try:
        found = np.concatenate([forecaster(windows[:1]), forecaster(windows[1:])])
    except Exception as error:
        raise InputError(f"{what} does not run on ONNX Runtime at every batch size: {error}") from error
    errors = np.abs(found - expected)
    rms, departure = (float(np.sqrt(np.mean((x / scale) ** 2))) for x in (errors, expected - windows[:, -1:]))
    if not (errors <= _allowed(expected, windows, scale)).all():
        differs = f"differs from the model by {rms:.2g} of a column's spread (root mean square)"
        if forecaster.metadata["precision"] == "fp32":
            raise InputError(
                f"{what} {differs}, so nothing was written. A model must not branch on its input's values "
                "or size, or draw random numbers, when it predicts."
            )
        if not rms < departure:
            raise InputError(
                f"{what} {differs}, which is more than repeating the last row does ({departure:.2g}), "
                "so nothing was written. Use --precision fp32."
            )
        if rms > _NOTABLE_ERROR * departure:
            logger.warning("%s %s; repeating the last row differs by %.2g.", what, differs, departure)
    return {"max_error": float((errors / scale).max()), "rms_error": rms}
