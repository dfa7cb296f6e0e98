"""A trained model as one ONNX graph, from the user's units to the user's units."""

import copy
import io
import logging
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from instep._base.errors import InputError
from instep._base.extras import require
from instep._engines.build import plain_module
from instep._models.contract import ModelSpec, Predictor
from instep._models.solver import Array, SolvedModel

OPSET = 17
INPUT, OUTPUT = "windows", "forecast"
_MOST_BYTES = 2**31 - 2**20  # of one protobuf message


class _InUserUnits(torch.nn.Module):
    """Scaling and the anchor stay in float64, so the network sees small numbers whatever the units.

    (x - mean) / scale - (last - mean) / scale is (x - last) / scale, so an anchored model needs no mean.
    """

    mean: torch.Tensor
    scale: torch.Tensor

    def __init__(
        self, core: torch.nn.Module, dtype: torch.dtype, anchor: bool, mean: Array, scale: Array
    ) -> None:
        super().__init__()
        self.core, self.core_dtype, self.anchor = core.to(dtype), dtype, anchor
        self.register_buffer("mean", torch.tensor(mean, dtype=torch.float64))
        self.register_buffer("scale", torch.tensor(scale, dtype=torch.float64))

    def forward(self, windows: torch.Tensor) -> torch.Tensor:
        origin = windows[:, -1:].double() if self.anchor else self.mean
        output = self.core(((windows.double() - origin) / self.scale).to(self.core_dtype))
        return (output.double() * self.scale + origin).to(windows.dtype)


def onnx_graph(
    model: Predictor, spec: ModelSpec, mean: Array, scale: Array, precision: str, io_type: str
) -> Any:
    """The graph as an `onnx.ModelProto`. `io_type` is the NumPy name of its input's and output's type."""
    onnx = require("onnx", extra="onnx", purpose="Export to ONNX")
    dtype = torch.float16 if precision == "fp16" else torch.float32
    if isinstance(model, SolvedModel):
        core = copy.deepcopy(model.module)
        if precision == "fp32":  # on smooth data a solved matrix has large entries that nearly cancel
            dtype = torch.float64
    else:
        core = plain_module(spec)
        core.load_state_dict(model.state(), strict=False)  # a tied weight is stored under one of its names
    whole = _InUserUnits(core, dtype, spec.anchor, mean, scale).eval()
    if sum(value.nbytes for value in whole.state_dict().values()) > _MOST_BYTES:
        raise InputError(f"The weights of {spec.name} pass the 2 GiB that one ONNX file holds.")
    example = torch.from_numpy(np.tile(mean, (2, spec.lookback, 1)).astype(io_type))
    graph = onnx.load_from_string(_trace(whole, example, spec.name))
    output_shape = graph.graph.output[0].type.tensor_type.shape.dim
    output_shape[1].dim_value, output_shape[2].dim_value = spec.horizon, spec.columns
    return _quantized(onnx, graph) if precision == "int8" else graph


def _trace(module: torch.nn.Module, example: torch.Tensor, name: str) -> bytes:
    file: Any = io.BytesIO()
    # The tracing exporter takes a fraction of a second and needs no other package.
    tracing: dict[str, Any] = {"dynamo": False} if torch.__version__ >= "2.5" else {}
    try:
        with _quietly():
            torch.onnx.export(
                module,
                (example,),
                file,
                input_names=[INPUT],
                output_names=[OUTPUT],
                dynamic_axes={INPUT: {0: "batch"}, OUTPUT: {0: "batch"}},
                opset_version=OPSET,
                **tracing,
            )
    except RuntimeError as error:
        raise InputError(f"The model {name} has no ONNX form: {str(error).splitlines()[0]}") from error
    return file.getvalue()


def _quantized(onnx: Any, graph: Any) -> Any:
    quantization = require("onnxruntime.quantization", extra="onnx", purpose="Export to ONNX")
    with tempfile.TemporaryDirectory() as folder, _quietly():
        before, after = Path(folder, "fp32.onnx"), Path(folder, "int8.onnx")
        onnx.save(graph, before)
        # reduce_range: without VNNI, a CPU adds pairs of 8-bit products in 16 bits, and they saturate.
        quantization.quantize_dynamic(
            before,
            after,
            ["MatMul", "LSTM", "Conv"],
            per_channel=True,
            reduce_range=True,
            weight_type=quantization.QuantType.QInt8,
        )
        return onnx.load(after)


@contextmanager
def _quietly() -> Iterator[None]:
    """The tools warn of what might go wrong. The check that follows them finds out whether it did."""
    root, silence = logging.getLogger(), logging.NullHandler()
    level = root.manager.disable
    root.addHandler(silence)  # or the quantizer's first message would configure the user's logging
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(level)
        root.removeHandler(silence)
