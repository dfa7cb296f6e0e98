"""A finished run's forecaster, rebuilt from its files."""

from collections.abc import Mapping
from dataclasses import fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from instep._base.errors import InputError, suggest
from instep._base.spelling import command, setting
from instep._data import Dataset, Layout, ReadOptions, read
from instep._forecast.bands import Bands
from instep._forecast.config.request import as_paths
from instep._forecast.config.settings import READING, Settings, checked, decides_result
from instep._forecast.config.trust import check_trusted
from instep._forecast.forecaster import Forecaster, Single, leading_spec
from instep._forecast.problem.problem import Member, Problem, table_dtype
from instep._models.catalog import entry
from instep._models.contract import ModelSpec, Predict
from instep._runs import names
from instep._runs.result import Result
from instep._runs.tensors import group_of, read_tensors

_REBUILT = ("forecaster", "in_numpy")


class TrainedModel:
    def __init__(
        self, folder: Path, result: Result, *, trust_code: bool = False, tested: bool = False
    ) -> None:
        """With `tested`, it is the fit that was scored, before the run learnt the test part too."""
        if result["status"] != "done":
            raise InputError(
                f"{folder} has no finished model: its status is {result['status']}. "
                f"Finish it with: {command('train', out=folder, resume=True)}"
            )
        self.folder, self.result, self._trust_code = folder, result, trust_code
        try:
            self.settings = Settings.from_mapping(
                {k: v for k, v in result["config"].items() if decides_result(k)}
            )
            self.problem = Problem.from_result(result)
            self.members = [
                Member(**own) for own in (result["tested"] if tested else result["model"]["members"])
            ]
        except (KeyError, TypeError) as error:
            raise InputError(
                f"{folder / names.RESULT} lacks {error}. Copy the run's folder again."
            ) from error
        for member in self.members:
            check_trusted(folder, member.name, trust_code)
        self.dtype = table_dtype(self.members, self.settings.precision)
        self.has_formulas = all(entry(member.name).formula for member in self.members)
        # Your own model may store a type that NumPy lacks.
        weights = read_tensors(
            folder / (names.TESTED if tested else names.WEIGHTS), "numpy" if self.has_formulas else "pt"
        )
        self._weights = group_of(weights, "weights") if tested else weights
        self._bands = group_of(weights, "bands") if tested else self._optional(names.INTERVALS)
        self.samples = self._optional(names.SAMPLES)
        self.runtimes: dict[str, Predict] = {}

    def as_tested(self) -> "TrainedModel":
        if not self.result.get("refitted"):
            return self
        return TrainedModel(self.folder, self.result, trust_code=self._trust_code, tested=True)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in _REBUILT} | {"runtimes": {}}

    def _optional(self, name: str) -> dict[str, Any]:
        """A deployed run may be just its result and weights."""
        return read_tensors(self.folder / name, "numpy") if (self.folder / name).exists() else {}

    @cached_property
    def forecaster(self) -> Forecaster:
        """Either framework's weights, at the precision in which they are stored."""
        import torch

        engine = {
            "engine": self.settings.engine,
            "precision": "fp64" if self.settings.precision == "fp64" else "fp32",
        }
        forecaster = Forecaster([Single.build(self.problem, member, **engine) for member in self.members])
        forecaster.load_state({name: torch.as_tensor(own) for name, own in self._weights.items()})
        return forecaster

    @cached_property
    def in_numpy(self) -> Forecaster:
        """The same forecaster without torch, if the run `has_formulas`."""
        return Forecaster.in_numpy(self.problem, self.members, self._weights)

    @property
    def spec(self) -> ModelSpec:
        return leading_spec(map(self.problem.spec, self.members))

    @cached_property
    def bands(self) -> Bands:
        if not self._bands:
            return Bands.as_given(self.spec)
        if (
            not {"levels", "quantiles", "calm"}
            <= self._bands.keys()
            <= {field.name for field in fields(Bands)}
        ):
            raise InputError(
                f"{self.folder / names.INTERVALS} holds no intervals. Copy the run's folder again."
            )
        return Bands.from_state({name: np.asarray(own) for name, own in self._bands.items()})

    def checked_bands(self) -> Bands:
        if not self.bands.exist:
            raise InputError(
                f"a band needs validation residuals, and {self.folder} has none. "
                f"Train with a validation part in {setting('split')}, or with {setting('model', 'auto')}."
            )
        return self.bands

    def read(self, data: Any, reading: Mapping[str, Any], only: list[str] | None = None) -> Dataset:
        """As training read: the targets, before any is repeated, and then the inputs. Or `only` these."""
        for name in reading.keys() - READING:
            raise InputError(f"there is no setting {name!r} for reading data. {suggest(name, READING)}")
        columns = only or [*self.problem.targets[:: self.settings.repeat_columns], *self.problem.inputs]
        if isinstance(data, Dataset):
            return data.with_columns(columns)
        if (stored := self.result["layout"]) is None:
            return self._read_with_no_layout(data, reading, columns)
        layout = Layout.from_json(stored)
        return read(
            data, ReadOptions(**checked(reading)), layout=layout.only(only) if only else layout
        ).with_columns(columns)

    def _read_with_no_layout(self, data: Any, reading: Mapping[str, Any], columns: list[str]) -> Dataset:
        """A run of format 1 kept only its flags."""
        paths = as_paths(data)
        if all(path.endswith((".npy", ".npz")) for path in paths) if paths else isinstance(data, np.ndarray):
            kept = {name: getattr(self.settings.reading, name) for name in ("max_gap", "missing_values")}
            dataset = read(data, ReadOptions(**kept | checked(reading)))
            by_place = not set(columns) <= set(dataset.columns) and len(dataset.columns) == len(columns)
            return replace(dataset, columns=columns) if by_place else dataset.with_columns(columns)
        changed: dict[str, Any] = {"graph": None, **checked(reading), "columns": tuple(columns)}
        options = replace(self.settings.reading, **changed)
        means = self.problem.scaling.mean[:: self.settings.repeat_columns]
        dataset = read(data, options.with_means(means)).with_columns(columns)
        trained, given = self.result["data"]["step_seconds"], dataset.step_seconds
        if trained and given and abs(given / trained - 1) > 0.01:
            remedy = (
                "Add " + setting("resample", f"{trained:g}s")
                if given < trained
                else "Give data with the training step"
            )
            raise InputError(
                f"{dataset.source} has a row every {given:g} s, and the model learned from one every "
                f"{trained:g} s. {remedy}."
            )
        return dataset
