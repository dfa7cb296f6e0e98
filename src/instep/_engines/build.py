"""From a spec and settings to a model on its engine."""

from typing import Any

import torch

from instep._base.errors import InputError, listing, suggest
from instep._engines.autograd.network import ReferenceNetwork
from instep._models.catalog import BLENDS, MODELS, Model, entry, load
from instep._models.contract import ModelSpec, Predictor
from instep._models.solver import FixedModel


def build(
    spec: ModelSpec,
    *,
    framework: str = "torch",
    engine: str = "fast",
    precision: str = "fp32",
    device: str = "cpu",
    gpu_engine: str = "reference",
    seed: int = 0,
) -> Predictor:
    """The model, with the same initial weights for one seed in every engine and framework.

    Where no fast engine supports the model and its problem, it gets the reference one. `.engine` says which.
    """
    model = entry(spec.name)
    _check(spec, model)
    if model.solver:
        return load(model.plain)(spec)
    module = plain_module(spec, seed)
    if not isinstance(module, torch.nn.Module):
        return FixedModel(spec, module)
    if not any(value.requires_grad for value in module.parameters()):
        if engine == "fast" and model.fast:
            return load(model.fast)(spec, module, precision)
        return FixedModel(spec, module)
    if framework == "tensorflow":
        if model.keras is None or not spec.is_plain or device != "cpu":
            raise InputError(
                f"The model {spec.name!r} has no TensorFlow twin for this job: twins are of the built-in "
                "networks, on the CPU, with no inputs or quantiles. Use the framework torch."
            )
        return load(model.keras)(spec, module, precision)
    if engine == "fast" and device == "cpu" and model.fast and not model.pretrained:
        fast = load(model.fast)
        if fast.supports(spec, precision) and not _wants_amx(model, precision):
            return fast(spec, module, precision)
    if engine == "fast" and device != "cpu" and model.gpu and gpu_engine != "reference" and spec.is_plain:
        return load(model.gpu)(spec, module, precision, device, gpu_engine)
    return ReferenceNetwork(spec, module, precision, device)


def plain_module(spec: ModelSpec, seed: int = 0) -> Any:
    """The network as an ordinary float32 torch module, without the anchor."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed % 2**63)
        return load(entry(spec.name).plain)(spec)


def flops_per_window(spec: ModelSpec, run_length: int, windows: int = 0) -> float | None:
    """Operations in the matrix products of one training step, for each window. None where not counted.

    Given the `windows` in a rank's step, it leaves out what the CPU's expanded head saves.
    """
    model = MODELS.get(spec.name)
    if not model or not model.flops or not spec.is_plain:
        return None
    flops = load(model.flops)(spec, run_length)
    if not windows or not model.head_width:
        return flops
    from instep._engines.cpu.expanded_head import BLOCK, multiplications_saved

    blocks = -(-windows // min(run_length, BLOCK))
    return flops - 2 * multiplications_saved(spec, model.head_width, windows, blocks) / windows


def _check(spec: ModelSpec, model: Model) -> None:
    if ":" not in spec.name and spec.name not in MODELS:
        raise InputError(f"There is no model {spec.name!r}. {suggest(spec.name, MODELS)}")
    if spec.has_inputs and not model.inputs:
        able = [*BLENDS, *(name for name, other in MODELS.items() if other.inputs)]
        raise InputError(
            f"The model {spec.name} cannot take past, known or static inputs. "
            f"Leave them out, or choose one of {listing(able)}."
        )


def _wants_amx(model: Model, precision: str) -> bool:
    """torch reaches AMX through oneDNN. The compiled kernels have only AVX-512's bf16, which is slower."""
    if not model.large_products or precision not in ("amp", "bf16"):
        return False
    from instep._jit.target import this_cpu

    return this_cpu(precision).has("amx-bf16")
