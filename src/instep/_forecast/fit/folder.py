"""A run's folder, held by one job at a time and never taken from an earlier run."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from instep._base.errors import InputError
from instep._base.spelling import setting
from instep._forecast.config.settings import Settings
from instep._runs import Claim, claim, names, new_folder
from instep._runs.ownership import foreign, is_own
from instep._runs.result import Result, read_result

_RESULTS = (names.RESULT, names.REPORT, names.WEIGHTS, names.INTERVALS, names.FORECASTS, names.TRACE)


def earlier_result(settings: Settings) -> Result | None:
    """The result.json that `resume` continues from, if any. Refuses a used folder without `resume`."""
    if settings.out is None:
        return None
    folder = Path(settings.out)
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{setting('out', folder)} is a file. Give a new folder.")
    held = [name for name in (*_RESULTS, names.CHECKPOINTS) if (folder / name).exists()]
    if not held:
        return None
    if not settings.resume:
        if names.CHECKPOINTS not in held and not any(is_own(folder / name) for name in held):
            raise foreign(folder / held[0])
        raise InputError(
            f"{folder} already holds a run ({held[0]}). "
            f"Choose another {setting('out')}, or continue it with {setting('resume', True)}."
        )
    if names.RESULT not in held:
        raise InputError(
            f"{folder} has no {names.RESULT}, so its settings are unknown. Choose another {setting('out')}."
        )
    return read_result(folder)


@contextmanager
def claimed(settings: Settings, earlier: Result | None) -> Iterator[Claim]:
    folder = new_folder(settings.runs_folder, settings.model) if settings.out is None else settings.out
    with claim(
        folder,
        writes=[
            *_RESULTS,
            names.SAMPLES,
            names.TESTED,
            names.LEARNT,
            names.CHECKPOINTS,
            "logs",
            "failure.json",
        ],
    ) as held:
        if earlier_result(settings) != earlier:
            raise InputError(f"another job wrote to {folder} while this one read its data. Run it again.")
        yield held
