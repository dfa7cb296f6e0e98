"""A finished run's model, rebuilt from its files, on each runtime."""

from collections.abc import Mapping
from dataclasses import fields, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from instep._base.errors import InputError, suggest
from instep._data import Dataset, Scaling, read
from instep._data.options import ReadOptions
from instep._engines.build import build
from instep._forecast import intervals, layout
from instep._forecast.preparation import table_dtype
from instep._forecast.request import as_paths
from instep._forecast.scoring import Forecaster, Units
from instep._forecast.settings import READING, Settings, checked, decides_result
from instep._forecast.tensor_files import read_tensors
from instep._models.contract import ModelSpec, Predictor, Windows
from instep._ranks.world import thread_budget

RUNTIMES = {"torch": None, "onnx": "fp32", "onnx-fp16": "fp16", "onnx-int8": "int8"}


class TrainedModel:
    def __init__(self, folder: Path, result: Mapping[str, Any]) -> None:
        if result["status"] != "done":
            raise InputError(
                f"{folder} has no finished model: its status is {result['status']}. "
                f"Unless it diverged, finish it with: instep train --out {folder} --resume"
            )
        self.folder, self.result = folder, result
        try:
            self._read_result()
        except (KeyError, TypeError) as error:
            raise InputError(
                f"{folder / layout.RESULT} lacks {error}. Copy the run's folder again."
            ) from error
        self._weights = read_tensors(folder / layout.WEIGHTS)
        # These two are optional: a deployed run may be just its result and weights.
        self._intervals, self._samples = (
            read_tensors(folder / name) if (folder / name).exists() else None
            for name in (layout.INTERVALS, layout.SAMPLES)
        )
        self._built: dict[str, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_built": {}}

    def _read_result(self) -> None:
        data, model = self.result["data"], self.result["model"]
        self.settings = Settings.from_mapping(
            {name: value for name, value in self.result["config"].items() if decides_result(name)}
        )
        self.columns: list[str] = data["columns"]
        self.scaling = Scaling.from_json(self.result["scaling"])
        scale = self.scaling.scale
        self.units = Units(self.columns, scale / np.array(self.result["scaling"]["deviation"]), scale)
        self.dtype = table_dtype(model["name"], self.settings.precision)
        adjacency = None
        if graph := data.get("graph"):
            adjacency = np.zeros((graph["nodes"], graph["nodes"]))
            adjacency[graph["from"], graph["to"]] = graph["weight"]
        shape = len(self.columns), self.settings.lookback, self.settings.horizon
        self.spec = ModelSpec(model["name"], *shape, self.settings.anchor, adjacency, model["options"])

    def read(self, data: Any, reading: Mapping[str, Any]) -> Dataset:
        """The data with the model's columns, in its order, before any are repeated."""
        for name in reading.keys() - READING:
            raise InputError(f"there is no data flag {name!r}. {suggest(name, READING)}")
        names = self.columns[:: self.settings.repeat_columns]
        paths = as_paths(data)
        unnamed = (
            all(path.endswith((".npy", ".npz")) for path in paths) if paths else isinstance(data, np.ndarray)
        )
        if unnamed:
            kept = {name: getattr(self.settings.reading, name) for name in ("max_gap", "missing_values")}
            dataset = read(data, ReadOptions(**kept | checked(reading)))
            if set(names) <= set(dataset.columns):
                return dataset.with_columns(names)
            if len(dataset.columns) != len(names):
                raise InputError(
                    f"{dataset.source} has {len(dataset.columns)} columns with no names, and the model needs "
                    f"{len(names)}. Give them in the order of data.columns in {self.folder / layout.RESULT}."
                )
            return replace(dataset, columns=names)
        changes: dict[str, Any] = {"graph": None, **checked(reading), "columns": tuple(names)}
        means = self.scaling.mean[:: self.settings.repeat_columns]
        dataset = read(data, replace(self.settings.reading, **changes).with_means(means)).with_columns(names)
        trained, given = self.result["data"]["step_seconds"], dataset.step_seconds
        if trained and given and abs(given / trained - 1) > 0.01:
            remedy = f"Add --resample {trained:g}s" if given < trained else "Give data with the training step"
            raise InputError(
                f"{dataset.source} has a row every {given:g} s, and the model learned from one every "
                f"{trained:g} s. {remedy}."
            )
        return dataset

    def half_widths(self, level: float) -> Forecaster | None:
        """Of scaled windows' intervals. None where the run has no validation residuals."""
        if self._intervals is None:
            return None
        if self._intervals.keys() != {field.name for field in fields(intervals.Intervals)}:
            raise InputError(
                f"{self.folder / layout.INTERVALS} holds no intervals. Copy the run's folder again."
            )
        return intervals.Intervals(**self._intervals).half_widths(level)

    def forecaster(self, runtime: str) -> Forecaster:
        """From scaled windows to scaled forecasts."""
        if runtime not in RUNTIMES:
            raise InputError(f"there is no runtime {runtime!r}. {suggest(runtime, RUNTIMES)}")
        if runtime not in self._built:
            precision = RUNTIMES[runtime]
            self._built[runtime] = self._onnx(precision) if precision else self._in_torch().predict
        return self._built[runtime]

    def export(self, path: Path, precision: str, io: str) -> dict[str, Any]:
        from instep._engines.onnx.export import export_onnx

        scaling = self.scaling
        sample = scaling.undo(self._sample_windows())
        metadata = {"columns": self.columns, "step_seconds": self.result["data"]["step_seconds"]}
        model = self._in_torch()
        return export_onnx(
            model, self.spec, scaling.mean, scaling.scale, path, precision, sample, io=io, metadata=metadata
        )

    def _in_torch(self) -> Predictor:
        """Either framework's weights, at the precision in which they are stored."""
        precision = "fp64" if self.settings.precision == "fp64" else "fp32"
        model = build(self.spec, engine=self.settings.engine, precision=precision)
        model.load_state(self._weights)
        return model

    def _onnx(self, precision: str) -> Forecaster:
        from instep._engines.onnx.export import OnnxForecaster

        with TemporaryDirectory() as scratch:
            self.export(Path(scratch, "model.onnx"), precision, "float64")
            session = OnnxForecaster(
                Path(scratch, "model.onnx"), min(thread_budget(), torch.get_num_threads())
            )

        def forecast(inputs: Windows) -> torch.Tensor:
            forecasts = session(self.scaling.undo(inputs.copied_out().numpy()))
            return torch.from_numpy(self.scaling.apply(forecasts)).to(inputs.rows)

        return forecast

    def _sample_windows(self) -> NDArray[np.floating]:
        """Real windows where the run kept them, or else slow random walks."""
        if self._samples is not None:
            return self._samples["windows"].numpy()
        steps = np.random.default_rng(0).normal(size=(8, self.spec.lookback, self.spec.columns))
        return 0.05 * steps.cumsum(axis=1)
