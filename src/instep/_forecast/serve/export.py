"""A run as one ONNX graph, from the user's units to the user's units."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch

from instep._base.errors import InputError
from instep._base.spelling import setting
from instep._engines.build import plain_module
from instep._engines.onnx.export import OnnxForecaster, export_onnx
from instep._forecast.bands import Bands
from instep._forecast.forecaster import Forecaster
from instep._forecast.problem.problem import Problem
from instep._forecast.serve.trained import TrainedModel
from instep._models.blend import blended, point
from instep._models.catalog import entry
from instep._models.contract import Predict, Windows, skipping
from instep._models.solver import SolvedModel, in_torch
from instep._models.transform import ROLES, Scaled, anchored, wanted_by
from instep._ranks.world import thread_budget


class Whole(torch.nn.Module):
    """Scaling and the anchor stay in float64, so each model sees small numbers whatever the units.

    Its outputs are the forecast and any quantiles. With no `bands`, they are the forecaster's own output.
    """

    def __init__(
        self,
        problem: Problem,
        forecaster: Forecaster,
        bands: Bands | None,
        levels: Sequence[float],
        precision: str,
    ) -> None:
        super().__init__()
        self.problem, self.singles, self.spec = problem, forecaster.singles, forecaster.spec
        self.bands, self.levels, self.dtypes = bands, levels, []
        self.cores: list[Any] = []
        for single in self.singles:
            dtype = torch.float16 if precision == "fp16" else torch.float32
            if isinstance(single.model, SolvedModel):
                core = copy.deepcopy(single.model.module)
                # On smooth data a solved matrix has large entries that nearly cancel.
                dtype = single.model.dtype if precision == "fp32" or single.spec.quantiles else dtype
            else:
                core = plain_module(single.spec)
                core.load_state_dict(single.model.state(), strict=False)  # a tied weight is stored once
            self.cores.append(self._held(core, dtype))
            self.dtypes.append(dtype)
        wanted = {name for core in self.cores for name in wanted_by(core)}
        dated = any(getattr(core, "reads_times", "times" in wanted_by(core)) for core in self.cores)
        self.inputs = [
            "windows",
            *(role for role in ROLES if role in wanted and getattr(problem, role).width),
        ]
        self.inputs += ["times"] * dated + ["moments"] * any(s.spec.scaling == "series" for s in self.singles)
        self.outputs = ["forecast", *["quantiles"] * bool(levels)]
        self.eval()

    def _held(self, core: Any, dtype: torch.dtype) -> Any:
        """Only what this module holds becomes the graph's weights, which can be quantized."""
        if isinstance(core, torch.nn.Module):
            self.add_module(f"core{len(self.cores)}", core.to(dtype))
            return core
        core = in_torch(core, dtype)
        for number, values in enumerate(core.state_dict().values()):
            self.register_buffer(f"core{len(self.cores)}_{number}", values)
        return core

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        problem, given = self.problem, {name: x.double() for name, x in zip(self.inputs, inputs, strict=True)}
        mean, scale = torch.tensor(problem.scaling.mean), torch.tensor(problem.scaling.scale)
        windows = (given["windows"] - mean) / scale
        forecast, beside = self._forecast(windows, self._beside(given, mean, scale))
        if self.bands is None:
            by_column = (lambda values: values[:, None]) if forecast.dim() == 4 else (lambda values: values)
            return ((forecast * by_column(scale) + by_column(mean)).to(inputs[0].dtype),)
        if self.spec.masked:
            windows = Scaled.of(replace(self.spec, scaling="column"), windows, beside).windows
        outputs = [self.bands.floored(point(forecast), windows) * scale + mean]
        if self.levels:
            offsets = self.bands.offsets(self.spec, forecast, windows, beside, self.levels)
            outputs.append(
                self.bands.floored(point(forecast)[..., None] + offsets, windows) * scale[:, None]
                + mean[:, None]
            )
        return tuple(output.to(inputs[0].dtype) for output in outputs)

    def _beside(
        self, given: dict[str, torch.Tensor], mean: torch.Tensor, scale: torch.Tensor
    ) -> dict[str, torch.Tensor]:
        problem, windows = self.problem, given["windows"]
        each = torch.zeros_like(windows[:, :1, :1])
        along = each.expand(-1, problem.lookback + problem.horizon, -1)
        beside = {
            "observed": ~windows.isnan(),
            "zero": each - mean / scale,
            "times": given["times"] / 86400 if "times" in given else along[..., 0],
            "past": along[:, : problem.lookback, :0],
            "known": along[..., :0],
            "static": each[:, 0, :0],
        }
        for role in given.keys() & ROLES:
            beside[role] = getattr(problem, role)(given[role], partial(torch.tensor, dtype=torch.float64))
        if "moments" in given:
            beside["moments"] = (given["moments"] - torch.stack([mean, 0 * mean])) / scale
        return beside

    def _forecast(self, windows: torch.Tensor, beside: dict[str, torch.Tensor]) -> tuple[torch.Tensor, Any]:
        forecasts = []
        for single, core, dtype in zip(self.singles, self.cores, self.dtypes, strict=True):
            skipped = self.problem.lookback - single.spec.lookback
            scaled = Scaled.of(single.spec, windows[:, skipped:], skipping(beside, skipped))
            forecasts.append(scaled.undo(anchored(core, single.spec, scaled.windows, scaled.beside, dtype)))
        weights = [single.member.weight for single in self.singles]
        return blended(forecasts, weights, self.spec.quantiles), beside


def export(
    model: TrainedModel, path: Path, precision: str, io: str, levels: Sequence[float], *, raw: bool = False
) -> dict[str, Any]:
    for member in model.members:
        if entry(member.name).pretrained:
            raise InputError(
                f"{model.folder} uses the pretrained {member.name}, which has no ONNX form here. "
                f"Export a run of {setting('model', 'auto')}."
            )
    problem, layout = model.problem, model.result["layout"] or {}
    bands = None if raw else model.checked_bands() if levels else model.bands
    whole, exact = (Whole(problem, model.forecaster, bands, levels, own) for own in (precision, "fp32"))
    metadata = {
        "model": model.result["model"]["name"],
        "lookback": problem.lookback,
        "horizon": problem.horizon,
        "columns": problem.targets,
        "step_seconds": model.result["data"]["step_seconds"],
        "inputs": whole.inputs,
        **{role: getattr(problem, role).columns for role in ROLES if role in whole.inputs},
        "categories": layout.get("categories", {}),
        "holidays": problem.holidays,
        "quantiles": list(levels),
    }
    sample = _sample(model)
    return export_onnx(
        whole,
        exact,
        {name: sample[name] for name in whole.inputs},
        problem.scaling.scale,
        path,
        precision,
        io,
        metadata,
    )


def on_onnx_runtime(model: TrainedModel, precision: str) -> Predict:
    problem = model.problem
    with TemporaryDirectory() as scratch:
        export(model, Path(scratch, "model.onnx"), precision, "float64", (), raw=True)
        session = OnnxForecaster(Path(scratch, "model.onnx"), min(thread_budget(), torch.get_num_threads()))

    def in_users_units(name: str, inputs: Windows) -> np.ndarray:
        if name == "windows":
            windows = problem.scaling.undo(inputs.copied_out().double().numpy())
            return (
                np.where(inputs.beside["observed"], windows, np.nan) if model.members[0].masked else windows
            )
        values = inputs.beside[name].double().numpy()
        if name == "moments":
            return np.stack(
                [problem.scaling.undo(values[:, 0]), values[:, 1] * problem.scaling.scale], axis=1
            )
        return 86400 * values if name == "times" else getattr(problem, name).undo(values)

    def predict(inputs: Windows) -> torch.Tensor:
        (forecast,) = session({name: in_users_units(name, inputs) for name in session.metadata["inputs"]})
        return torch.from_numpy(np.moveaxis(problem.scaling.apply(np.moveaxis(forecast, 2, -1)), -1, 2)).to(
            inputs.rows
        )

    return predict


def _sample(model: TrainedModel) -> dict[str, np.ndarray]:
    """Real windows where the run kept them, or else slow random walks."""
    problem, rows = model.problem, model.problem.lookback + model.problem.horizon
    steps = np.random.default_rng(0).normal(size=(8, problem.lookback, len(problem.targets)))
    sample = {name: values.astype(np.float64) for name, values in model.samples.items()} or {
        "windows": 0.05 * steps.cumsum(axis=1),
        "times": np.tile(86400 * (20_000 + (problem.step_days or 0) * np.arange(rows)), (8, 1)),
        "past": np.zeros((8, problem.lookback, len(problem.past.columns))),
        "known": np.zeros((8, rows, len(problem.known.columns))),
        "static": np.zeros((8, len(problem.static.columns))),
        "moments": np.tile([problem.scaling.mean, problem.scaling.scale], (8, 1, 1)),
    }
    return sample | {"windows": problem.scaling.undo(sample["windows"])}
