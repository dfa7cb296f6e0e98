"""Read the data, split and scale it, and settle the settings that depend on it. No torch is needed."""

import logging
import math
from dataclasses import dataclass, replace
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

from instep._base.errors import InputError, listing
from instep._data import Dataset, Scaling, Split, read, split
from instep._forecast.settings import Settings
from instep._models.catalog import MODELS, auto_run_length

logger = logging.getLogger(__name__)

_AUTO_CANDIDATES = ("linear", "dmd", "cnn", "lstm")
_LEARNING_RATES = {"adam": 3e-3, "adagrad": 0.02, "sgd": 0.1}
# (centre, spread) of each half of the columns: frequency and voltage; temperature and pressure.
_FIXED_SCALINGS = {"grid": ((60, 1 / (2 * math.pi)), (1, 0.1)), "climate": ((10, 12), (1015, 8))}


@dataclass(frozen=True)
class Prepared:
    settings: Settings  # with nothing left to choose
    dataset: Dataset
    split: Split
    scaling: Scaling  # of what the model sees
    standard: Scaling  # of the errors that are reported
    fingerprint: str
    seconds: float

    def description(self) -> dict[str, Any]:
        """`data` of result.json."""
        dataset, parts = self.dataset, self.split
        return {
            "kind": dataset.kind,
            "series": len(dataset.series),
            "rows": len(dataset.values),
            "columns": dataset.columns,
            "step_seconds": dataset.step_seconds,
            "windows": {"train": len(parts.train), "val": len(parts.val), "test": len(parts.test)},
            "fingerprint": self.fingerprint,
        }

    def announcement(self, folder: Path) -> str:
        parts, settings = self.split, self.settings
        return (
            f"Training {settings.model} on {len(parts.train):,} windows "
            f"of {len(self.dataset.columns):,} columns "
            f"({len(parts.val):,} to validate, {len(parts.test):,} to test), in {folder}"
        )

    def check_same_data(self, earlier: dict[str, Any]) -> None:
        now = self.description()
        if now["fingerprint"] == earlier.get("fingerprint"):
            return
        differences = [
            f"it had {earlier.get(key)} {key} and now has {now[key]}"
            for key in ("series", "rows")
            if now[key] != earlier.get(key)
        ]
        if now["columns"] != earlier.get("columns"):
            differences.append(
                f"its columns were {listing(earlier['columns'])} and are {listing(now['columns'])}"
            )
        raise InputError(
            f"{self.settings.out} cannot be resumed with other data: "
            f"{'; '.join(differences) or 'its shape is the same, but values or the graph differ'}. "
            "Give the data that it trained on, or start a new run with another --out."
        )


def prepare(data: Any, settings: Settings, ranks: int) -> Prepared:
    started = perf_counter()
    if data is None:
        raise InputError("no data was named. Give files or folders, or `data` in a --config file.")
    dataset = shaped(read(data, settings.reading), settings)
    if settings.split is None and settings.series_counts and settings.split_by != "time":
        settings = replace(settings, split=_fitted_counts(settings.series_counts, dataset), split_by="series")
    parts = split_as_set(dataset, settings)
    if not len(parts.train):
        raise InputError(f"--split gives no training window from {dataset.source}. Raise its first number.")
    if settings.model == "auto" and not len(parts.val):
        raise InputError("--model auto chooses on validation data, and --split leaves none. Give it a share.")
    standard = Scaling.fit(dataset, parts)
    scaling = standard if settings.scaling == "standard" else _fixed_scaling(settings.scaling, dataset)
    settings = _settled(settings, dataset, parts, ranks)
    return Prepared(
        settings, dataset, parts, scaling, standard, dataset.fingerprint(), perf_counter() - started
    )


def shaped(dataset: Dataset, settings: Settings) -> Dataset:
    rows = {"last_rows" if dataset.kind == "grid" else "first_rows": settings.series_rows}
    return dataset.reshaped(repeat_columns=settings.repeat_columns, **rows)


def split_as_set(dataset: Dataset, settings: Settings) -> Split:
    window = settings.lookback, settings.horizon
    spacing = {"shift": settings.window_shift, "leave_last": settings.leave_last}
    return split(dataset, settings.split, settings.split_by, *window, **spacing)


def candidates(settings: Settings) -> tuple[str, ...]:
    return _AUTO_CANDIDATES if settings.model == "auto" else (settings.model,)


def table_dtype(model: str, precision: str) -> str:
    solver = model in MODELS and MODELS[model].solver
    return "float64" if solver or precision == "fp64" else "float32"


def auto_batch_size(windows: int) -> int:
    """The largest power of two, from 32 to 1,024, that still gives an epoch 12 steps or more."""
    return min(1024, max(32, 1 << max(0, (windows // 12).bit_length() - 1)))


def _settled(settings: Settings, dataset: Dataset, parts: Split, ranks: int) -> Settings:
    batch_size = settings.batch_size or (settings.rank_batch_size or 0) * ranks
    batch_size = batch_size or auto_batch_size(len(parts.train))
    run_length = auto_run_length(candidates(settings)[-1], len(dataset.columns), batch_size)
    return replace(
        settings,
        ranks=ranks,
        batch_size=batch_size,
        run_length=settings.run_length or run_length,
        lr=settings.lr or _LEARNING_RATES[settings.optimizer],
        split=settings.split or (0.7, 0.1, 0.2),
        split_by=parts.by,
    )


def _fitted_counts(counts: tuple[float, ...], dataset: Dataset) -> tuple[float, ...]:
    have, wanted = len(dataset.series), int(sum(counts))
    if have >= wanted:
        return counts
    val, test = (max(1, round(count * have / wanted)) if count else 0 for count in counts[1:])
    if val + test >= have:
        raise InputError(
            f"the config divides {wanted} series, and {dataset.source} has {have}. "
            "Give more data, or --split-by time."
        )
    fitted = have - val - test, val, test
    logger.warning(
        "The config divides %d series, and %s has %d: taking %d to train, %d to validate and %d to test.",
        *(wanted, dataset.source, have, *fitted),
    )
    return fitted


def _fixed_scaling(name: str, dataset: Dataset) -> Scaling:
    if dataset.kind != name or dataset.features != 2:
        raise InputError(
            f"--scaling {name} holds constants for all columns of {name} data, and {dataset.source} is "
            f"{dataset.kind} data with {len(dataset.columns)} columns. Use --scaling standard."
        )
    centres, spreads = np.repeat(np.array(_FIXED_SCALINGS[name], np.float64), len(dataset.columns) // 2, 0).T
    return Scaling(centres, spreads)
