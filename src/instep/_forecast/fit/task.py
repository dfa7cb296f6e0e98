"""What a rank is sent: the problem, and where its table is."""

import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from instep._forecast.config.settings import Settings
from instep._forecast.evaluate.learnt import learnt_marks
from instep._forecast.fit import results
from instep._forecast.fit.examples import example_origins
from instep._forecast.fit.upcoming import Upcoming
from instep._forecast.problem.folds import Folds
from instep._forecast.problem.padding import Padding
from instep._forecast.problem.preparation import Prepared
from instep._forecast.problem.problem import Member, Problem, table_dtype, targets_of
from instep._forecast.problem.scaling import floors
from instep._forecast.problem.table import TableFile, write_table
from instep._ranks.world import World
from instep._runs.result import Result

Tables = dict[str, dict[str, TableFile]]  # the "sample", which may be all the data, and any "population"


@dataclass(frozen=True)
class StoredTable:
    files: dict[str, TableFile]
    folds: Folds
    padding: Padding
    numbers: np.ndarray | None = None  # of its series among all, if it is this rank's share


@dataclass(frozen=True)
class Task:
    settings: Settings
    problem: Problem
    members: list[Member]
    table: StoredTable
    population: StoredTable | None  # if the table is of a sample
    floors: dict[str, list[bool]]  # as the training rows show them, and as all rows do
    marks: np.ndarray  # of the rows that the stored fit will have learnt
    example_origins: np.ndarray
    upcoming: Upcoming | None
    folder: Path
    traces: Path  # each rank's, until they are merged
    opening_result: Result  # result.json until the job ends

    @classmethod
    def of(cls, prepared: Prepared, data: Any, folder: Path, scratch: Path, tables: Tables) -> "Task":
        """A collective, where the ranks hold a share each."""
        population = None
        if many := prepared.population:
            numbers = many.whole.numbers if many.whole.world else None
            population = StoredTable(tables["population"], many.folds, many.padding, numbers)
        return cls(
            *(prepared.settings, prepared.problem, prepared.members),
            table=StoredTable(tables["sample"], prepared.folds, prepared.padding),
            population=population,
            floors={part: floors(prepared.targets, prepared.folds.ranges(part)) for part in ("train", "all")},
            marks=_marks(prepared),
            example_origins=example_origins(prepared),
            upcoming=Upcoming.of(prepared),
            folder=folder.absolute(),
            traces=scratch / "traces",
            opening_result=results.opening_result(prepared, data, folder),
        )


def _marks(prepared: Prepared) -> np.ndarray:
    if not (many := prepared.population):
        return learnt_marks(prepared.targets, prepared.folds.ranges(prepared.learnt))
    targets = targets_of(many.whole.own, len(prepared.problem.targets))
    return np.sort(many.whole.joined(learnt_marks(targets, many.folds.ranges(prepared.learnt)), "marks"))


def write_tables(
    prepared: Prepared, folder: Path, wanted: Collection[str] = ("sample", "population")
) -> Tables:
    held = {"sample": (prepared.dataset, prepared.padding, prepared.folds)}
    if many := prepared.population:
        held["population"] = many.whole.own, many.padding, many.folds
    dtype = table_dtype(prepared.members, prepared.settings.precision)
    return {
        name: write_table(
            folder / name, dataset, prepared.problem, prepared.members, padding, folds.ranges("train"), dtype
        )
        for name, (dataset, padding, folds) in held.items()
        if name in wanted
    }


@contextmanager
def tables_of_host(prepared: Prepared, scratch: Path, world: World) -> Iterator[Tables]:
    """The first rank of each host writes the tables, and the others of that host map them.

    A share of the series has a table of its own.
    """
    folder, is_share = (
        scratch / f"table-{world.rank}",
        prepared.population and prepared.population.whole.world,
    )
    try:
        wanted = ["sample", "population"] if world.local_rank == 0 else ["population"] if is_share else []
        own = write_tables(prepared, folder, wanted)
        listed = {kind: {name: asdict(file) for name, file in files.items()} for kind, files in own.items()}
        offers = world.gather_values({"host": world.host, "tables": listed}, name="tables")[: world.rank + 1]
        yield {
            kind: {name: TableFile(**file) for name, file in files.items()}
            for offer in offers
            if offer["host"] == world.host
            for kind, files in offer["tables"].items()
        }
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        if world.rank:  # on a host that does not see rank 0's disk, this rank made it
            with suppress(OSError):
                scratch.rmdir()
