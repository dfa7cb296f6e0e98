"""Write a forecast to a file, but never over the data that it came from."""

import os
from collections.abc import Iterable
from glob import glob
from pathlib import Path
from typing import TYPE_CHECKING, Any

from instep._base.errors import InputError
from instep._base.spelling import setting
from instep._forecast.config.request import as_paths

if TYPE_CHECKING:
    from instep._forecast.serve.prediction import Prediction

_ENDINGS = (".csv", ".tsv", ".csv.gz", ".tsv.gz", ".parquet", ".pq", ".nc")


def check_destination(out: str | os.PathLike[str], sources: Iterable[Any]) -> None:
    if not Path(out).name.lower().endswith(_ENDINGS):
        raise InputError(
            f"{out} does not say which format to write. End its name in .csv, .tsv or .parquet, "
            "or for a field in .nc."
        )
    check_apart(out, sources, "out")


def check_apart(out: str | os.PathLike[str], sources: Iterable[Any], given_as: str) -> None:
    """Refuse a file that is one of the sources, lies in one, or matches one that is a glob."""
    file = Path(out)
    names = [str(Path(name).expanduser()) for source in sources for name in as_paths(source) or ()]
    found = [path for name in names for path in [name, *glob(name, recursive=True)]]  # noqa: PTH207
    places = [file, *file.absolute().parents] if file.exists() else []
    if any(place.samefile(path) for path in found if Path(path).exists() for place in places):
        raise InputError(
            f"{setting(given_as, out)} is the data itself, which would be lost. Choose another file."
        )


def write_prediction(made: "Prediction", out: str | os.PathLike[str]) -> int:
    """Returns how many rows it has."""
    from instep._data import write_forecast

    table = made.table()
    write_forecast(table, made.dataset, Path(out))
    return len(table)
