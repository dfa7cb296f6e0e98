"""What a run's folder holds, read so that any part may be absent."""

import logging
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from instep._base.errors import InputError, listing
from instep._base.files import read_json
from instep._base.spelling import command, setting
from instep._report.traces import trace_summary
from instep._report.units import is_number
from instep._runs.result import FORMAT, Result

logger = logging.getLogger(__name__)


def dig(document: Any, *keys: str) -> Any:
    """The value under these keys, or None where the path ends early."""
    for key in keys:
        document = document.get(key) if isinstance(document, Mapping) else None
    return document


def figure(document: Any, *keys: str) -> float | None:
    """Like `dig`, but only a finite number counts."""
    value = dig(document, *keys)
    return value if is_number(value) else None


def windows_in_an_epoch(result: Mapping[str, Any]) -> float:
    """All the training windows, unless the model draws a fixed number of batches from them."""
    windows = figure(result, "data", "windows", "train") or 0
    batch, steps = figure(result, "config", "batch_size"), figure(result, "speed", "steps")
    if not (batch and steps and result.get("history")):
        return windows
    each = steps / len(result["history"])
    return windows if each == math.ceil(windows / batch) else each * batch


@dataclass(frozen=True)
class RunRecord:
    folder: Path
    name: str
    result: dict[str, Any]
    failure: dict[str, Any] | None

    @classmethod
    def of(cls, folder: Path, result: Result) -> "RunRecord":
        return cls(folder, result["name"], dict(result), None)

    @property
    def status(self) -> str:
        # Under another launcher, nobody is left to change the status that a job starts with.
        return "failed" if self.failure else str(self.result.get("status") or "failed")

    @property
    def model(self) -> str:
        return str(dig(self.result, "model", "name") or dig(self.result, "config", "model") or "the model")

    @property
    def history(self) -> list[dict[str, Any]]:
        return self.result.get("history") or []

    @property
    def ranks(self) -> list[dict[str, Any]]:
        return self.result.get("ranks") or []

    def figure(self, *keys: str) -> float | None:
        return figure(self.result, *keys)

    @cached_property
    def forecasts(self) -> dict[str, Any] | None:
        return _optional(self.folder / "forecasts.json")


def read_run(path: Path) -> RunRecord:
    """Read a run, given its folder or its result.json. `instep run` leaves only a failure or a trace."""
    folder = path.parent if path.name == "result.json" and path.is_file() else path
    has_result = (folder / "result.json").is_file()
    result = read_json(folder / "result.json", newest_format=FORMAT) if has_result else _script_result(folder)
    if has_result and "status" not in result:
        raise InputError(f"{folder / 'result.json'} has no status, so `instep train` did not write it.")
    # A run that was resumed to its end has overcome its failure.
    failure = (
        None if result.get("status") == "done" else _optional(folder / "failure.json", newest_format=None)
    )
    return RunRecord(folder, folder.resolve().name, result, failure)


def read_runs(paths: Sequence[Path]) -> list[RunRecord]:
    """Each run once, under names that tell them apart."""
    runs = list({run.folder.resolve(): run for run in (read_run(Path(path)) for path in paths)}.values())
    uses = Counter(run.name for run in runs)
    return [replace(run, name=str(run.folder)) if uses[run.name] > 1 else run for run in runs]


def _script_result(folder: Path) -> dict[str, Any]:
    if (folder / "summary.json").is_file():
        raise InputError(f"{folder} is a storage run. Open its report.html, or use instep storage reportgen.")
    accounts, failed = (
        trace_summary(folder / "trace.json").get("accounts"),
        (folder / "failure.json").is_file(),
    )
    if not accounts and not failed:
        raise InputError(_not_a_run(folder))
    return {"status": "failed" if failed else "done", "ranks": accounts}


def _optional(path: Path, newest_format: int | None = 1) -> dict[str, Any] | None:
    if not path.is_file():
        return None
    try:
        return read_json(path, newest_format=newest_format)
    except InputError as error:
        logger.warning("The report goes without it: %s", error)
        return None


def _not_a_run(path: Path) -> str:
    remedy = "Give the folder that `instep train` wrote, such as runs/NAME."
    if not path.exists():
        return f"{path} does not exist. {remedy}"
    if not path.is_dir():
        return f"{path} is a file, not a run's folder. {remedy}"
    if (path / "sweep.json").is_file():
        return f"{path} is a sweep. To write its report: {command('sweep', out=path, collect=True)}"
    if (path / "backtest.json").is_file():
        return f"{path} is a backtest. Its report is {path / 'report.html'}."
    if (path / "logs").is_dir():
        return (
            f"{path} has only logs. "
            f"Its job is still starting, or was `instep run` without {setting('profile', True)}."
        )
    if inside := sorted(found.parent.name for found in path.glob("*/result.json")):
        return f"{path} is not a run, but holds some: {listing(inside)}. To compare them all, give {path}/*"
    return f"{path} is not a run: it has no result.json. {remedy}"
