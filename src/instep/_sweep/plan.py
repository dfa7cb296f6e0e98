"""sweep.json: the data, the shared settings and the cells, so that any process can run any cell."""

import glob
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from instep._base.errors import InputError, listing
from instep._base.files import read_json, write_json
from instep._base.spelling import flag
from instep._base.urls import without_secrets
from instep._forecast.config.settings import Settings
from instep._runs import claim
from instep._sweep.grid import Cell, check_size
from instep._sweep.projection import Network

FORMAT = 2  # the cells of 1 had no `tuning`
# These change neither a result nor its timing, so a sweep may go on with others.
FREE_SETTINGS = ("stall_timeout", "max_restarts")


@dataclass(frozen=True)
class SweepPlan:
    folder: Path
    directory: str  # where the command was given; relative paths and `module:factory` start there
    data: list[str]
    settings: dict[str, Any]
    cells: list[Cell]
    network: Network

    def run_folder(self, cell: Cell) -> Path:
        return self.folder / "runs" / cell.name

    def log(self, cell: Cell) -> Path:
        return self.folder / "logs" / f"{cell.name}.log"

    def error_file(self, cell: Cell) -> Path:
        """Why the cell failed. It may have done so before it had a run's folder."""
        return self.folder / "logs" / f"{cell.name}.error.json"

    def save(self) -> None:
        stored = {key: value for key, value in asdict(self).items() if key != "folder"}
        write_json(self.folder / "sweep.json", {"format": FORMAT, **stored})
        for name in ("runs", "logs"):
            (self.folder / name).mkdir(exist_ok=True)


def read_plan(folder: Path) -> SweepPlan:
    path = folder / "sweep.json"
    if not path.is_file():
        raise InputError(f"{folder} holds no sweep. To start one, give the data: instep sweep DATA --out DIR")
    stored = read_json(path, newest_format=FORMAT)
    try:
        cells = [Cell(**cell) for cell in stored["cells"]]
        network = Network(**stored["network"])
        return SweepPlan(
            folder.resolve(), stored["directory"], stored["data"], stored["settings"], cells, network
        )
    except (KeyError, TypeError) as error:
        raise InputError(
            f"{path} is not as instep wrote it ({error}). Start again in a new --out."
        ) from error


def make_plan(
    folder: Path, data: Sequence[str], settings: Mapping[str, Any], cells: Sequence[Cell], threads: int
) -> SweepPlan:
    """A new plan, or the one in `folder` with these cells added. `threads` serves where none are set."""
    earlier = read_plan(folder) if (folder / "sweep.json").exists() else None
    shared = {"threads": earlier.settings.get("threads") if earlier else threads, **settings}
    paths = [path if "://" in path else str(Path(path).expanduser().absolute()) for path in data]
    plan = SweepPlan(
        folder.resolve(), str(Path.cwd()), paths, json.loads(json.dumps(shared)), list(cells), Network()
    )
    return _grown(earlier, plan) if earlier else plan


def check_data(data: Sequence[str]) -> None:
    """Every cell would fail on a missing path, so say so once, first."""
    for name in data:
        path = Path(name).expanduser()
        if without_secrets(name) != name:
            raise InputError(
                f"sweep.json would hold the secret part of {without_secrets(name)}. "
                "Download the data, or give a URL that needs no password or query."
            )
        if "://" not in name and not path.exists() and not glob.glob(str(path), recursive=True):  # noqa: PTH207 (an absolute pattern)
            raise InputError(f"{name} does not exist. Give the files or folders that hold the data.")


@contextmanager
def holding(folder: Path, *, slurm: bool = False) -> Iterator[None]:
    """Make the sweep's folder, and keep a second sweep out of it: the two would spoil each other's times."""
    held = sorted(path.name for path in folder.glob("[!.]*"))
    if held and "sweep.json" not in held:
        raise InputError(f"{folder} holds {listing(held, 3)} and no sweep. Choose a new or empty --out.")
    scripts = ["sweep.sbatch", "submit.sh"] * slurm
    with claim(folder, writes=["sweep.json", "sweep.csv", "report.html", "runs", "logs", *scripts]):
        yield


def _grown(earlier: SweepPlan, plan: SweepPlan) -> SweepPlan:
    before, now = (Settings.from_mapping(each.settings).to_mapping() for each in (earlier, plan))
    changes = [
        f"{flag(name)} was {before[name]} and is now {now[name]}"
        for name in before
        if before[name] != now[name] and name not in FREE_SETTINGS
    ]
    if [Path(path).resolve() for path in earlier.data] != [Path(path).resolve() for path in plan.data]:
        changes.append(f"the data was {listing(earlier.data, 3)}")
    if changes:
        raise InputError(
            f"the sweep in {plan.folder} has other settings, so its runs would not compare with these: "
            f"{'; '.join(changes)}. Give the same ones, or choose another --out."
        )
    cells = list(dict.fromkeys([*earlier.cells, *plan.cells]))
    check_size(len(cells))
    return replace(earlier, settings=plan.settings, cells=cells)
