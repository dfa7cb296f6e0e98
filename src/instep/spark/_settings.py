"""What a fit was asked for, as plain values that are checked once, on the driver."""

import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from instep._base.errors import InputError, whole_number

Shapes = list[list[int]] | None
DEFAULT_BATCH = 32


@dataclass(frozen=True)
class Settings:
    features: list[str]
    labels: list[str]
    weight: str | None
    input_shapes: Shapes
    label_shapes: Shapes
    validation_column: str | None
    validation_fraction: float
    batch_size: int  # global, over all of a step's backward passes
    val_batch_size: int  # global
    passes: int
    lr_scale: int
    epochs: int
    train_steps: int | None
    val_steps: int | None
    seed: int
    shuffle: bool

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys([*self.features, *self.labels, *filter(None, [self.weight])]))

    @classmethod
    def checked(cls, given: Mapping[str, Any], ranks: int) -> "Settings":
        """From an estimator's parameters."""
        features, labels = (column_names(name, given[name]) for name in ("feature_cols", "label_cols"))
        whole = {name: optional_count(name, given[name]) for name in _COUNTS}
        # Only `batch_size` is for each rank, and scales the learning rate. It has this meaning in Horovod.
        scale = ranks if whole["batch_size"] and not whole["global_batch_size"] else 1
        batch = whole["global_batch_size"] or (whole["batch_size"] or DEFAULT_BATCH) * scale
        passes = whole["backward_passes_per_step"] or 1
        validation, seed = given["validation"], given["random_seed"] or 0
        by_column = isinstance(validation, str)
        is_fraction = isinstance(validation, numbers.Real) and 0 <= float(validation) < 1
        if not (by_column or is_fraction or validation is None):
            raise InputError(f"validation is {validation!r}. Give a fraction below 1, or a column's name.")
        if not isinstance(seed, numbers.Integral):
            raise InputError(f"random_seed is {seed!r}. Give a whole number.")
        return cls(
            features=features,
            labels=labels,
            weight=given["sample_weight_col"],
            input_shapes=shapes_for("input_shapes", given["input_shapes"], features),
            label_shapes=shapes_for("label_shapes", given["label_shapes"], labels),
            validation_column=validation if by_column else None,
            validation_fraction=0.0 if by_column else float(validation or 0),
            batch_size=batch * passes,
            val_batch_size=(whole["val_batch_size"] or 0) * ranks or batch,
            passes=passes,
            lr_scale=scale,
            epochs=whole["epochs"] or 1,
            train_steps=whole["train_steps_per_epoch"],
            val_steps=whole["validation_steps_per_epoch"],
            seed=int(seed),
            shuffle=bool(given["shuffle"]) and given["shuffle_buffer_size"] != 0,
        )


_COUNTS = (
    "backward_passes_per_step",
    "batch_size",
    "epochs",
    "global_batch_size",
    "train_steps_per_epoch",
    "val_batch_size",
    "validation_steps_per_epoch",
)


def optional_count(name: str, value: Any) -> int | None:
    return None if value is None else whole_number(name, value)


def column_names(name: str, value: Any) -> list[str]:
    names = [value] if isinstance(value, str) else value
    if not (isinstance(names, list | tuple) and names and all(isinstance(item, str) for item in names)):
        raise InputError(f"{name} is {value!r}. Give a list of column names.")
    return list(names)


def shapes_for(name: str, value: Any, columns: list[str]) -> Shapes:
    if value is None:
        return None
    try:
        shapes = [[-1 if size is None else int(size) for size in shape] for shape in value]
    except (TypeError, ValueError):
        shapes = []
    if len(shapes) != len(columns):
        raise InputError(
            f"{name} is {value!r}. Give a list with one shape for each of {', '.join(columns)}, "
            "such as [[-1, 1, 28, 28]] for one column."
        )
    return shapes


def one_each(name: str, value: Any, labels: list[str]) -> list[Any]:
    """A value for each label column, from a list or from one that serves all."""
    values = list(value) if isinstance(value, list | tuple) else [value]
    if len(values) not in (1, len(labels)):
        raise InputError(f"{name} has {len(values)} entries for {len(labels)} label columns. Give one each.")
    return values * (len(labels) // len(values))
