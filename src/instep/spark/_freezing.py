"""Models, optimizers and losses as bytes: their code pickled, and their tensors apart, as safetensors."""

import io
import pickle
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import cloudpickle
import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from instep._base.errors import InputError

_PLAIN_DTYPES = {"bool", "float16", "float32", "float64", "int8", "int16", "int32", "int64", "uint8"}


@dataclass(frozen=True)
class Frozen:
    code: bytes
    tensors: bytes

    def thaw(self) -> Any:
        return _Thawer(self).load()


def freeze(value: Any, custom_objects: Mapping[str, Any] | None = None, model: Any = None) -> Frozen:
    """`model`'s tensors are stored under its own names for them. Tensors come back on the CPU."""
    file = io.BytesIO()
    freezer = _Freezer(file, custom_objects or {}, model)
    try:
        freezer.dump(value)
    except (pickle.PicklingError, TypeError) as error:
        raise InputError(
            f"The model, a loss or another parameter cannot be pickled: {error}. Keep sessions, DataFrames, "
            "locks and open files out of them."
        ) from error
    return Frozen(file.getvalue(), safetensors.numpy.save(freezer.arrays))


class _Freezer(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO, custom_objects: Mapping[str, Any], model: Any) -> None:
        super().__init__(file)
        self.arrays: dict[str, NDArray[Any]] = {}
        self._custom_objects, self._torch, self._keras = (
            custom_objects,
            *map(sys.modules.get, ("torch", "keras")),
        )
        self._references: dict[int, tuple[Any, tuple[Any, ...]]] = {}  # The object keeps its id from reuse.
        named = model.state_dict(keep_vars=True) if hasattr(model, "named_buffers") else {}
        self._names = {id(tensor): name for name, tensor in named.items()}

    def persistent_id(self, value: Any) -> tuple[Any, ...] | None:
        if id(value) not in self._references:
            if not (reference := self._tensor(value) or self._keras_object(value)):
                return None
            self._references[id(value)] = value, (len(self._references), *reference)
        return self._references[id(value)][1]

    def _tensor(self, value: Any) -> tuple[Any, ...] | None:
        torch = self._torch
        if (
            not torch
            or type(value) not in (torch.Tensor, torch.nn.Parameter)
            or value.layout != torch.strided
        ):
            return None
        dtype = str(value.dtype).removeprefix("torch.")
        if dtype not in _PLAIN_DTYPES and dtype != "bfloat16":
            return None
        array = (value.float() if dtype == "bfloat16" else value).detach().cpu().numpy()
        name = self._keep(self._names.get(id(value), f"other/{len(self.arrays)}"), array)
        return "torch", name, dtype, type(value) is torch.nn.Parameter, value.requires_grad and value.is_leaf

    def _keras_object(self, value: Any) -> tuple[Any, ...] | None:
        keras = self._keras
        if not keras or not isinstance(value, keras.Layer | keras.Loss | keras.Metric | keras.Optimizer):
            return None
        # Keras has no public way to the layers within a layer.
        parts = value._flatten_layers() if isinstance(value, keras.Layer) else [value]
        own_classes = {
            keras.saving.get_registered_name(type(part)): type(part)
            for part in parts
            if not type(part).__module__.startswith("keras.")
        }
        custom = {**keras.saving.get_custom_objects(), **own_classes, **self._custom_objects}
        config = keras.saving.serialize_keras_object(value)
        config.pop("compile_config", None)
        weights = value.weights if isinstance(value, keras.Layer) else []
        names = [self._keep(f"{len(self.arrays)}/{weight.path}", weight.numpy()) for weight in weights]
        # The estimator compiles, so the config needs only those of the custom objects that it names.
        needed = {name: item for name, item in custom.items() if name.rpartition(">")[2] in str(config)}
        return "keras", config, needed, names

    def _keep(self, name: str, array: NDArray[Any]) -> str:
        self.arrays[name] = np.asarray(array, order="C")
        return name


class _Thawer(pickle.Unpickler):
    def __init__(self, frozen: Frozen) -> None:
        super().__init__(io.BytesIO(frozen.code))
        self._arrays = safetensors.numpy.load(frozen.tensors)
        self._thawed: dict[int, Any] = {}

    def find_class(self, module: str, name: str) -> Any:
        """A pickle names a class by its private module, which may have moved. Its public home has not."""
        try:
            return super().find_class(module, name)
        except (ModuleNotFoundError, AttributeError):
            if not module.startswith("instep."):
                raise
            return super().find_class(module.partition("._")[0], name)

    def persistent_load(self, reference: tuple[Any, ...]) -> Any:
        number, kind, *details = reference
        if number not in self._thawed:
            self._thawed[number] = self._tensor(*details) if kind == "torch" else self._keras_object(*details)
        return self._thawed[number]

    def _tensor(self, name: str, dtype: str, is_parameter: bool, requires_grad: bool) -> Any:
        import torch

        tensor = torch.tensor(self._arrays[name], dtype=getattr(torch, dtype))
        return (
            torch.nn.Parameter(tensor, requires_grad)
            if is_parameter
            else tensor.requires_grad_(requires_grad)
        )

    def _keras_object(self, config: dict[str, Any], custom_objects: dict[str, Any], names: list[str]) -> Any:
        import keras

        # Safe mode would refuse lambdas, and guard nothing: the config comes out of a pickle.
        with keras.saving.custom_object_scope(custom_objects):
            value = keras.saving.deserialize_keras_object(config, custom_objects, safe_mode=False)
        if names:
            value.set_weights([self._arrays[name] for name in names])
        return value
