"""A run's folder, held by one job at a time and never taken from an earlier run."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from instep._base.errors import InputError
from instep._base.files import read_json
from instep._forecast import layout
from instep._forecast.settings import Settings
from instep._runs import Claim, claim, new_folder

_RESULTS = (layout.RESULT, layout.REPORT, layout.WEIGHTS, layout.INTERVALS, layout.FORECASTS, layout.TRACE)


def earlier_result(settings: Settings) -> dict[str, Any] | None:
    """The result.json that `--resume` continues from, if any. Refuses a used folder without `--resume`."""
    if settings.out is None:
        return None
    folder = Path(settings.out)
    if folder.exists() and not folder.is_dir():
        raise InputError(f"--out {folder} is a file. Give a new folder.")
    held = [name for name in (*_RESULTS, layout.CHECKPOINTS) if (folder / name).exists()]
    if not held:
        return None
    if not settings.resume:
        raise InputError(
            f"{folder} already holds a run ({held[0]}). Choose another --out, or continue it with --resume."
        )
    if layout.RESULT not in held:
        raise InputError(
            f"{folder} has no {layout.RESULT}, so its settings are unknown. Choose another --out."
        )
    result = read_json(folder / layout.RESULT, newest_format=layout.FORMAT)
    if not isinstance(result.get("config"), dict) or not isinstance(result.get("data"), dict):
        raise InputError(f"{folder / layout.RESULT} is not a training run's. Choose another --out.")
    return result


@contextmanager
def claimed(settings: Settings, earlier: dict[str, Any] | None) -> Iterator[Claim]:
    folder = new_folder(settings.runs_folder, settings.model) if settings.out is None else settings.out
    with claim(
        folder, writes=[*_RESULTS, layout.SAMPLES, layout.CHECKPOINTS, "logs", "failure.json"]
    ) as held:
        if earlier_result(settings) != earlier:
            raise InputError(f"another job wrote to {folder} while this one read its data. Run it again.")
        yield held
