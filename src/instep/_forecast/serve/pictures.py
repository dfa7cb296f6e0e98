"""A plot: which forecast is drawn, and where the picture may go."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from instep._base.errors import InputError
from instep._base.extras import require
from instep._base.files import replacing, writing
from instep._base.spelling import setting
from instep._forecast.serve.output import check_apart
from instep._runs.ownership import foreign

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from instep._forecast.serve.trained import TrainedModel

_USUAL_LEVELS = (0.05, 0.25, 0.75, 0.95)
_MARK = "instep: a plot of a forecast"
_MARK_KEYS = {".png": "Software", ".svg": "Creator", ".pdf": "Creator"}
_LARGEST_BYTES = 1 << 26


def plot(model: "TrainedModel", data: Any, panels: int = 8, **asked: Any) -> "Figure":
    """`asked` is what `predict` takes. Where it names no band, the 50% and 90% ones are drawn."""
    require("matplotlib", extra="plot", purpose="A plot")
    from instep._forecast.serve.figure import draw
    from instep._forecast.serve.prediction import predict

    if isinstance(panels, bool) or not isinstance(panels, int) or not 1 <= panels <= 100:
        raise InputError(f"panels is {panels!r}. It must be a whole number from 1 to 100.")
    named = asked.get("quantiles") is not None or asked.get("interval") or model.problem.quantiles
    if not named and model.bands.exist:
        asked["quantiles"] = _USUAL_LEVELS
    return draw(predict(model, data, **asked), asked.get("interval"), panels)


def check_picture(file: str | os.PathLike[str], sources: Iterable[Any]) -> None:
    """Before any work: the package is there, and nothing of the user's would be lost."""
    path = Path(file)
    check_apart(path, sources, "plot")
    if path.suffix.lower() not in _MARK_KEYS:
        raise InputError(
            f"{setting('plot', path)} does not say which format to write. End it in .png, .svg or .pdf."
        )
    if os.path.lexists(path) and not _is_own(path):
        raise foreign(path, "plot")
    require("matplotlib", extra="plot", purpose=setting("plot"))


def write_picture(model: "TrainedModel", data: Any, path: Path, **asked: Any) -> None:
    figure = plot(model, data, **asked)
    with writing(path, setting("plot")), replacing(path) as scratch:
        figure.savefig(scratch, metadata={_MARK_KEYS[path.suffix.lower()]: _MARK})


def _is_own(path: Path) -> bool:
    if path.is_symlink() or not path.is_file() or path.stat().st_size > _LARGEST_BYTES:
        return False
    content = path.read_bytes()
    return not content or _MARK.encode() in content
