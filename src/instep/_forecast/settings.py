"""Every setting of a training job. The command line, config files and Python all fill this one class."""

import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, fields
from numbers import Integral, Real
from typing import Any

from instep._base.errors import InputError, suggest
from instep._data.options import ReadOptions
from instep._models.catalog import MODELS


@dataclass(frozen=True)
class Rule:
    """What a setting may hold. `local` ones do not change the result, so a resumed run may change them."""

    kind: type
    help: str
    choices: tuple[str, ...] = ()
    least: float = 1
    auto: bool = False  # "auto" stands for None: chosen from the data
    local: bool = False


def _setting(default: Any, kind: type, help: str, **rule: Any) -> Any:
    return field(default=default, metadata={"rule": Rule(kind, help, **rule)})


def _choice(help: str, *choices: str, local: bool = False) -> Any:
    return _setting(choices[0], str, help, choices=choices, local=local)


@dataclass(frozen=True)
class Settings:
    model: str = _setting("lstm", str, f"{', '.join(MODELS)}, auto (best on validation), or module:factory")
    framework: str = _choice("what computes the network", "torch", "tensorflow")
    precision: str = _choice("of the network's arithmetic", "fp32", "fp64", "amp", "bf16", "fp16")
    engine: str = _choice("reference is plain PyTorch on the same batches", "fast", "reference")
    anchor: bool = _setting(True, bool, "forecast the change from the window's last row")
    model_options: Mapping[str, Any] | None = _setting(None, dict, "what only some models read")
    lookback: int = _setting(60, int, "rows that a forecast sees")
    horizon: int = _setting(30, int, "rows that it predicts")

    batch_size: int | None = _setting(None, int, "windows in a step, over all ranks", auto=True)
    epochs: int = _setting(20, int, "passes over the training windows")
    lr: float | None = _setting(None, float, "the peak learning rate", least=0, auto=True)
    optimizer: str = _choice("how a gradient moves the weights", "adam", "adagrad", "sgd")
    schedule: str = _choice("of the learning rate", "cosine", "constant")
    seed: int = _setting(0, int, "of the first weights and the order of windows", least=0)
    run_length: int | None = _setting(None, int, "consecutive windows that are shuffled as one", auto=True)
    exact: bool = _setting(False, bool, "give the same bits at any rank count")

    split: tuple[float, ...] | None = _setting(
        None, tuple, "train,validation,test as shares or whole counts (default: 0.7,0.1,0.2)"
    )
    split_by: str | None = _setting(
        None, str, "along time, or by whole series", choices=("time", "series"), auto=True
    )
    scaling: str = _choice(
        "by the training rows, or by ProxyTSPRD's constants", "standard", "grid", "climate"
    )
    window_shift: int = _setting(1, int, "rows from one window to the next")
    leave_last: int = _setting(0, int, "rows at the end of each series that no window uses", least=0)
    series_rows: int | None = _setting(None, int, "keep a scenario's last N rows, or another series' first N")
    repeat_columns: int = _setting(1, int, "repeat each column N times, to widen the job")

    ranks: int | None = _setting(None, int, "processes (default: 1, or the launcher's)", local=True)
    threads: int | None = _setting(None, int, "for each rank", auto=True, local=True)
    backend: str = _choice("of the reductions", "auto", "gloo", "nccl", "mpi", local=True)
    device: str = _choice("auto is cpu, or the --device of `instep run`", "auto", "cpu", "cuda", local=True)
    out: str | None = _setting(None, os.PathLike, "the run's folder (default: new, under runs/)", local=True)
    resume: bool = _setting(False, bool, "continue the run in --out, at any rank count", local=True)
    checkpoint_every: int | None = _setting(None, int, "steps (default: each epoch)", local=True)
    max_restarts: int = _setting(0, int, "restarts from the last checkpoint", least=0, local=True)
    stall_timeout: float | None = _setting(
        None, float, "seconds that ranks wait for one with no progress (default: 60)", least=0, local=True
    )
    profile: bool = _setting(False, bool, "write trace.json, for Perfetto", local=True)

    # ProxyTSPRD's ways to give a batch, a split and a place. Their plain forms above win over them.
    rank_batch_size: int | None = _setting(None, int, "windows in a step on each rank")
    series_counts: tuple[float, ...] | None = _setting(
        None, tuple, "a split by series that shrinks in proportion where the data has fewer"
    )
    runs_folder: str = _setting("runs", os.PathLike, "where a new run's folder is made", local=True)

    reading: ReadOptions = field(default_factory=ReadOptions)

    @classmethod
    def from_mapping(cls, given: Mapping[str, Any]) -> "Settings":
        values = checked(given)
        reading = {name: values.pop(name) for name in READING if name in values}
        return cls(**values, reading=ReadOptions(**reading))

    def to_mapping(self) -> dict[str, Any]:
        values = asdict(self)
        reading = values.pop("reading")
        return {name: _plain(value) for name, value in (values | reading).items()}


RULES: dict[str, Rule] = {item.name: item.metadata["rule"] for item in fields(Settings) if item.metadata}
READING = tuple(item.name for item in fields(ReadOptions))


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def decides_result(name: str) -> bool:
    return name not in ("data", "cache") and not (name in RULES and RULES[name].local)


def checked(given: Mapping[str, Any], source: str = "") -> dict[str, Any]:
    """The settings that have a value, each in its one form. `source` names their file in errors."""
    values = {}
    for name, value in given.items():
        if name not in RULES and name not in READING:
            raise InputError(f"{source}there is no setting {name!r}. {suggest(name, [*RULES, *READING])}")
        try:
            value = _check(name, RULES[name], value) if name in RULES else _check_reading(name, value)
        except ValueError as wanted:
            raise InputError(f"{source}{name} ({flag(name)}) is {value!r}. {wanted}") from None
        if value is not None:
            values[name] = value
    return values


def _check_reading(name: str, value: Any) -> Any:
    wanted: Any = {"max_gap": int, "graph": str | os.PathLike}.get(name, str)
    if name in ("columns", "missing_values"):
        wanted = Iterable
    if value is not None and not isinstance(value, wanted):
        raise ValueError(
            f"It must be {({int: 'a whole number', Iterable: 'a list of names'}).get(wanted, 'text')}."
        )
    return None if value is None else getattr(ReadOptions(**{name: value}), name)


def _check(name: str, rule: Rule, value: Any) -> Any:
    if value is None or (rule.auto and isinstance(value, str) and value == "auto"):
        return None
    if name == "stall_timeout" and isinstance(value, float) and value == math.inf:
        return value
    if rule.kind in (int, float):
        return _number(rule, value)
    if rule.kind is tuple:
        return _parts(value)
    if rule.kind is os.PathLike and isinstance(value, str | os.PathLike) and os.fspath(value):
        return os.fspath(value)
    if not isinstance(value, rule.kind):
        wanted = {bool: "true or false", dict: "a table of options", str: "text"}.get(rule.kind, "a path")
        raise ValueError(f"It must be {wanted}.")
    if rule.choices and value not in rule.choices:
        raise ValueError(f"Choose from: {', '.join(rule.choices)}.")
    if name == "model" and value not in (*MODELS, "auto") and ":" not in str(value):
        raise ValueError(f"Choose from: {', '.join(MODELS)}, auto, or module:factory.")
    return value


def _number(rule: Rule, value: Any) -> float:
    if rule.kind is int:
        if isinstance(value, Integral) and not isinstance(value, bool) and rule.least <= int(value) < 2**63:
            return int(value)
        raise ValueError(f"It must be a whole number, {rule.least} or more{', or auto' * rule.auto}.")
    if isinstance(value, Real) and not isinstance(value, bool) and rule.least < float(value) < math.inf:
        return float(value)
    raise ValueError(f"It must be a number above {rule.least}.")


def _parts(value: Any) -> tuple[float, ...]:
    wanted = ValueError("It must be three numbers, for train, validation and test: 0.7,0.1,0.2 or 8,1,1.")
    try:
        parts = [float(part) for part in (value.split(",") if isinstance(value, str) else value)]
    except (TypeError, ValueError):
        raise wanted from None
    if len(parts) != 3 or not all(0 <= part < math.inf for part in parts):
        raise wanted
    return tuple(map(int, parts)) if all(part.is_integer() for part in parts) else tuple(parts)


def _plain(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return list(value) if isinstance(value, tuple) else value
