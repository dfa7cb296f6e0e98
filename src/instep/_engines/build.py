"""From a spec and settings to a model on its engine."""

import os
from importlib import import_module
from typing import Any

import torch

from instep._base.errors import InputError, suggest
from instep._engines.autograd.network import PRECISIONS, ReferenceNetwork
from instep._models.catalog import MODELS, OPTIONS, Model
from instep._models.contract import ModelSpec, Network, Solver


def build(
    spec: ModelSpec,
    *,
    framework: str = "torch",
    engine: str = "fast",
    precision: str = "fp32",
    device: str = "cpu",
    seed: int = 0,
) -> Network | Solver:
    """The model, with the same initial weights for one seed in every engine and framework.

    Where the model has no fast engine, it gets the reference one. `.engine` says which it has.
    """
    _check_choice("framework", framework, ["torch", "tensorflow"])
    _check_choice("engine", engine, ["fast", "reference"])
    _check_choice("precision", precision, list(PRECISIONS))
    model = _entry(spec.name)
    if spec.name in MODELS:
        for key in spec.options:
            _check_choice("model option", key, OPTIONS)
    if model.solver:
        return _load(model.plain)(spec)
    module = plain_module(spec, seed)
    if framework == "tensorflow":
        if model.keras is None:
            raise InputError(f"The model {spec.name!r} has no TensorFlow twin. Use --framework torch.")
        if device != "cpu":
            raise InputError("The TensorFlow twins run on the CPU. Use --device cpu, or --framework torch.")
        return _load(model.keras)(spec, module, precision)
    if engine == "fast" and device == "cpu" and model.fast and not _wants_bf16_instructions(model, precision):
        return _load(model.fast)(spec, module, precision)
    if (
        engine == "fast"
        and device != "cpu"
        and model.gpu
        and os.environ.get("INSTEP_GPU_ENGINE") in ("1", "cudnn")
    ):
        return _load(model.gpu)(spec, module, precision, device)
    return ReferenceNetwork(spec, module, precision, device)


def plain_module(spec: ModelSpec, seed: int = 0) -> torch.nn.Module:
    """The network as an ordinary float32 torch module, without the anchor."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed % 2**63)
        return _load(_entry(spec.name).plain)(spec)


def flops_per_window(spec: ModelSpec, run_length: int, windows: int = 0) -> float | None:
    """Operations in the matrix products of one training step, for each window. None where not counted.

    Given the `windows` in a rank's step, it leaves out what the CPU's expanded head saves.
    """
    model = MODELS.get(spec.name)
    if not model or not model.flops:
        return None
    flops = _load(model.flops)(spec, run_length)
    if not windows or not model.head_width:
        return flops
    from instep._engines.cpu.expanded_head import BLOCK, multiplications_saved

    blocks = -(-windows // min(run_length, BLOCK))
    return flops - 2 * multiplications_saved(spec, model.head_width, windows, blocks) / windows


def _entry(name: str) -> Model:
    if ":" in name:
        return Model("_models.factory:user_module")
    _check_choice("model", name, list(MODELS))
    return MODELS[name]


def _wants_bf16_instructions(model: Model, precision: str) -> bool:
    """torch reaches AMX and AVX512-BF16 through oneDNN. The compiled kernels multiply in float32."""
    if not model.large_products or precision not in ("amp", "bf16"):
        return False
    from instep._jit.target import this_cpu

    return this_cpu(precision).multiplies_bf16


def _check_choice(setting: str, value: str, known: list[str]) -> None:
    if value not in known:
        raise InputError(f"There is no {setting} {value!r}. {suggest(value, known)}")


def _load(place: str) -> Any:
    module, name = place.split(":")
    return getattr(import_module(f"instep.{module}"), name)
