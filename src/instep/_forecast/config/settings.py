"""Every setting of a training job. The command line, config files and Python all fill this one class."""

import math
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, field, fields
from numbers import Integral, Real
from typing import Any

from instep._base.errors import InputError, suggest
from instep._base.spelling import setting
from instep._data.options import ReadOptions
from instep._forecast.config.forms import Levels, Span, levels, names, parts, span
from instep._models.catalog import BLENDS, MODELS
from instep._models.losses import LOSSES


@dataclass(frozen=True)
class Rule:
    """What a setting may hold. `local` ones do not change the result, so a resumed run may change them."""

    kind: type
    help: str
    choices: tuple[str, ...] = ()
    least: float = 1
    auto: bool = False  # "auto" stands for None: chosen from the data
    local: bool = False


_FORMS: dict[type, Callable[[Any], Any]] = {tuple: parts, list: names, Levels: levels, Span: span}


def _setting(default: Any, kind: type, help: str, **rule: Any) -> Any:
    return field(default=default, metadata={"rule": Rule(kind, help, **rule)})


def _choice(help: str, *choices: str, local: bool = False) -> Any:
    return _setting(choices[0], str, help, choices=choices, local=local)


@dataclass(frozen=True)
class Settings:
    target: tuple[str, ...] | None = _setting(None, list, "what to forecast (default: each other signal)")
    known: tuple[str, ...] | None = _setting(
        None, list, "inputs known in advance, such as a weather forecast"
    )
    past: tuple[str, ...] | None = _setting(None, list, "inputs known only up to now")
    static: tuple[str, ...] | None = _setting(None, list, "facts about a series")
    holidays: str | None = _setting(None, str, "a country or region, such as US or AU-VIC")
    horizon: int | str | None = _setting(None, Span, "rows to forecast, or a span such as 24h (default: 30)")
    lookback: int | str | None = _setting(None, Span, "rows or span that a forecast sees", auto=True)
    quantiles: tuple[float, ...] | None = _setting(None, Levels, "to learn and to give, such as 0.1,0.5,0.9")

    model: str = _setting(
        "auto", str, f"a blend: {', '.join(BLENDS)}; or {', '.join(MODELS)}, module:factory"
    )
    model_options: Mapping[str, Any] | None = _setting(None, dict, "what only some models read")
    pretrained: str | None = _setting(None, os.PathLike, "the hub name or folder of chronos-2's weights")
    loss: str | None = _setting(None, str, "what a network minimises", choices=tuple(LOSSES), auto=True)
    scaling: str | None = _setting(
        None,
        str,
        "by window where there are several series, else by column (standard); grid and climate are constants",
        choices=("column", "series", "window", "standard", "grid", "climate"),
        auto=True,
    )
    anchor: bool = _setting(True, bool, "forecast the change from the window's last row")
    refit: bool | None = _setting(None, bool, "learn from all rows after the test (default: blends do)")
    framework: str = _choice("what computes the network", "torch", "tensorflow")
    precision: str = _choice("of the network's arithmetic", "fp32", "fp64", "amp", "bf16", "fp16")
    engine: str = _choice("reference is plain PyTorch on the same batches", "fast", "reference")
    gpu_engine: str = _choice(
        "the fast engine's kernels on a GPU", "reference", "triton", "cudnn", local=True
    )
    overlap: bool = _setting(False, bool, "reduce a GPU engine's head during the backward pass", local=True)

    batch_size: int | None = _setting(None, int, "windows in a step, over all ranks", auto=True)
    epochs: int | None = _setting(
        None, int, "passes over the training windows (auto: 20, but for mlp)", auto=True
    )
    lr: float | None = _setting(None, float, "the peak learning rate", least=0, auto=True)
    optimizer: str = _choice("how a gradient moves the weights", "adam", "adagrad", "sgd")
    schedule: str = _choice("of the learning rate", "cosine", "constant")
    seed: int = _setting(0, int, "of the first weights and the order of windows", least=0)
    run_length: int | None = _setting(None, int, "consecutive windows that are shuffled as one", auto=True)
    exact: bool = _setting(False, bool, "give the same bits at any rank count")
    start_from: str | None = _setting(None, os.PathLike, "a finished run to go on from, as `update` does")

    split: tuple[Any, ...] | None = _setting(
        None, tuple, "train,validation,test as shares or counts (0.7,0.1,0.2), or two dates"
    )
    split_by: str | None = _setting(
        None, str, "along time, or by whole series", choices=("time", "series"), auto=True
    )
    window_shift: int = _setting(1, int, "rows from one window to the next")
    leave_last: int = _setting(0, int, "rows at the end of each series that no window uses", least=0)
    series_rows: int | None = _setting(None, int, "keep a scenario's last N rows, or another series' first N")
    repeat_columns: int = _setting(1, int, "repeat each column N times, to widen the job")

    ranks: int | None = _setting(None, int, "processes (default: 1, or the launcher's)", local=True)
    threads: int | None = _setting(None, int, "for each rank", auto=True, local=True)
    backend: str = _choice("of the reductions", "auto", "gloo", "nccl", "mpi", local=True)
    device: str = _choice("auto is cpu, or the device of `instep run`", "auto", "cpu", "cuda", local=True)
    out: str | None = _setting(None, os.PathLike, "the run's folder (default: new, under runs/)", local=True)
    resume: bool = _setting(False, bool, "continue the run in its folder, at any rank count", local=True)
    checkpoint_every: int | None = _setting(None, int, "steps (default: each epoch)", local=True)
    max_restarts: int = _setting(0, int, "restarts from the last checkpoint", least=0, local=True)
    min_ranks: int | None = _setting(None, int, "go on without lost ranks, down to this many", local=True)
    stall_timeout: float | None = _setting(
        None, float, "seconds that ranks wait for one with no progress (default: 60)", least=0, local=True
    )
    profile: bool = _setting(False, bool, "write trace.json, for Perfetto", local=True)
    trust_code: bool = _setting(False, bool, "let a resumed run import the module that it names", local=True)

    # Other ways to give a batch, a split and a place. The plain forms above win over them.
    rank_batch_size: int | None = _setting(None, int, "windows in a step on each rank")
    series_counts: tuple[float, ...] | None = _setting(
        None, tuple, "a split by series that shrinks in proportion where the data has fewer"
    )
    runs_folder: str = _setting("runs", os.PathLike, "where a new run's folder is made", local=True)

    reading: ReadOptions = field(default_factory=ReadOptions)

    @classmethod
    def from_mapping(cls, given: Mapping[str, Any]) -> "Settings":
        values = checked(given)
        if "model" not in values and any(_is_set(name, values.get(name)) for name in _FOR_A_NAMED_NETWORK):
            values["model"] = "lstm"
        reading = {name: values.pop(name) for name in READING if name in values}
        return cls(**values, reading=ReadOptions(**reading))

    def to_mapping(self) -> dict[str, Any]:
        values = asdict(self)
        reading = values.pop("reading")
        return {
            name: _plain(value) for name, value in (values | reading).items() if name in (*RULES, *READING)
        }

    @property
    def roles(self) -> dict[str, tuple[str, ...]]:
        return {role: getattr(self, role) or () for role in ("target", "past", "known", "static")}


RULES: dict[str, Rule] = {item.name: item.metadata["rule"] for item in fields(Settings) if item.metadata}
READING = tuple(item.name for item in fields(ReadOptions) if item.name != "inputs")
_FOR_A_NAMED_NETWORK = (
    *("framework", "precision", "engine", "anchor", "gpu_engine", "overlap", "loss"),
    *("optimizer", "schedule", "run_length", "rank_batch_size", "repeat_columns", "scaling"),
)


def _is_set(name: str, value: Any) -> bool:
    if name == "scaling":
        return value in ("grid", "climate")
    return value is not None and value != getattr(Settings, name)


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
            raise InputError(f"{source}{name if source else setting(name)} is {value!r}. {wanted}") from None
        if value is not None:
            values[name] = value
    return values


def _check_reading(name: str, value: Any) -> Any:
    wanted: Any = {"max_gap": int, "graph": str | os.PathLike}.get(name, str)
    if name in ("columns", "missing_values"):
        wanted = Iterable
    elif name in ("series_column", "time_column") and isinstance(value, list | tuple):
        value = ",".join(map(str, value)) or "none"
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
    if rule.kind in _FORMS:
        return _FORMS[rule.kind](value)
    if rule.kind is os.PathLike and isinstance(value, str | os.PathLike) and os.fspath(value):
        return os.fspath(value)
    if not isinstance(value, rule.kind):
        wanted = {bool: "true or false", dict: "a table of options", str: "text"}.get(rule.kind, "a path")
        raise ValueError(f"It must be {wanted}.")
    if rule.choices and value not in rule.choices:
        raise ValueError(f"Choose from: {', '.join(rule.choices)}.")
    if name == "model" and value not in (*BLENDS, *MODELS) and ":" not in str(value):
        raise ValueError(f"Choose from: {', '.join([*BLENDS, *MODELS])}, or module:factory.")
    return value


def _number(rule: Rule, value: Any) -> float:
    if rule.kind is int:
        if isinstance(value, Integral) and not isinstance(value, bool) and rule.least <= int(value) < 2**63:
            return int(value)
        raise ValueError(f"It must be a whole number, {rule.least} or more{', or auto' * rule.auto}.")
    if isinstance(value, Real) and not isinstance(value, bool) and rule.least < float(value) < math.inf:
        return float(value)
    raise ValueError(f"It must be a number above {rule.least}.")


def _plain(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return list(value) if isinstance(value, tuple) else value
