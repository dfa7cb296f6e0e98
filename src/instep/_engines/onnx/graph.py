"""A torch module as an ONNX graph that takes any batch size."""

import io
import logging
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from instep._base.errors import InputError
from instep._base.extras import require

OPSET = 17
_MOST_BYTES = 2**31 - 2**20  # of one protobuf message


def onnx_graph(
    module: torch.nn.Module, sample: Mapping[str, np.ndarray], outputs: list[str], precision: str, name: str
) -> Any:
    """The graph as an `onnx.ModelProto`, with the inputs that `sample` has."""
    onnx = require("onnx", extra="onnx", purpose="Export to ONNX")
    if sum(value.nbytes for value in module.state_dict().values()) > _MOST_BYTES:
        raise InputError(f"The weights of {name} pass the 2 GiB that one ONNX file holds.")
    # Two windows that stand still, so that a model which branches on its values fails the check.
    example = {key: values[[0, 0]] for key, values in sample.items()}
    example["windows"] = np.nan_to_num(example["windows"][:, -1:]).repeat(example["windows"].shape[1], axis=1)
    tensors, file = tuple(map(torch.from_numpy, example.values())), io.BytesIO()
    # The newer exporter needs another package, takes over 15 times as long for a network, and writes larger
    # files that are no more exact.
    tracing: dict[str, Any] = {"dynamo": False} if torch.__version__ >= "2.5" else {}
    try:
        with _quietly():
            torch.onnx.export(
                module,
                tensors,
                file,  # type: ignore[arg-type]
                input_names=list(example),
                output_names=outputs,
                dynamic_axes={key: {0: "batch"} for key in (*example, *outputs)},
                opset_version=OPSET,
                **tracing,
            )
    except RuntimeError as error:
        raise InputError(f"The model {name} has no ONNX form: {str(error).splitlines()[0]}") from error
    graph = onnx.load_from_string(file.getvalue())
    for output, made in zip(graph.graph.output, module(*tensors), strict=True):
        for dimension, size in zip(output.type.tensor_type.shape.dim[1:], made.shape[1:], strict=False):
            dimension.dim_value = size
    return _quantized(onnx, graph) if precision == "int8" else graph


def _quantized(onnx: Any, graph: Any) -> Any:
    quantization = require("onnxruntime.quantization", extra="onnx", purpose="Export to ONNX")
    # A weight that is used twice reaches its second product through an Identity, and would stay a float.
    weights = {tensor.name for tensor in graph.graph.initializer}
    copies = [node for node in graph.graph.node if node.op_type == "Identity" and node.input[0] in weights]
    sources = {node.output[0]: node.input[0] for node in copies}
    for node in copies:
        graph.graph.node.remove(node)
    for node in graph.graph.node:
        node.input[:] = [sources.get(name, name) for name in node.input]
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
