"""What a rank is sent: the problem, and where its table is."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from instep._forecast.config.settings import Settings
from instep._forecast.fit import results
from instep._forecast.fit.examples import example_origins
from instep._forecast.fit.upcoming import Upcoming
from instep._forecast.problem.folds import Folds
from instep._forecast.problem.padding import Padding
from instep._forecast.problem.preparation import Prepared
from instep._forecast.problem.problem import Member, Problem, table_dtype
from instep._forecast.problem.scaling import floors
from instep._forecast.problem.table import TableFile, write_table
from instep._ranks.world import World
from instep._runs.result import Result


@dataclass(frozen=True)
class Task:
    settings: Settings
    problem: Problem
    members: list[Member]
    folds: Folds
    padding: Padding
    tables: dict[str, TableFile]
    floors: dict[str, list[bool]]  # as the training rows show them, and as all rows do
    example_origins: np.ndarray
    upcoming: Upcoming | None
    folder: Path
    traces: Path  # each rank's, until they are merged
    opening_result: Result  # result.json until the job ends

    @classmethod
    def of(
        cls, prepared: Prepared, data: Any, folder: Path, scratch: Path, tables: dict[str, TableFile]
    ) -> "Task":
        return cls(
            *(
                prepared.settings,
                prepared.problem,
                prepared.members,
                prepared.folds,
                prepared.padding,
                tables,
            ),
            floors={part: floors(prepared.targets, prepared.folds.ranges(part)) for part in ("train", "all")},
            example_origins=example_origins(prepared),
            upcoming=Upcoming.of(prepared),
            folder=folder.absolute(),
            traces=scratch / "traces",
            opening_result=results.opening_result(prepared, data, folder),
        )


def write_tables(prepared: Prepared, folder: Path) -> dict[str, TableFile]:
    dtype = table_dtype(prepared.members, prepared.settings.precision)
    learnt = prepared.folds.ranges("train")
    return write_table(
        folder, prepared.dataset, prepared.problem, prepared.members, prepared.padding, learnt, dtype
    )


@contextmanager
def tables_of_host(prepared: Prepared, scratch: Path, world: World) -> Iterator[dict[str, TableFile]]:
    """The first rank of each host writes the tables, and the others of that host map them."""
    folder = scratch / f"table-{world.rank}"
    try:
        own = write_tables(prepared, folder) if world.local_rank == 0 else {}
        offer = {"host": world.host, "tables": {name: asdict(table) for name, table in own.items()}}
        offers = world.gather_values(offer, name="tables")[: world.rank + 1]
        tables = [other["tables"] for other in offers if other["host"] == world.host and other["tables"]][-1]
        yield {name: TableFile(**table) for name, table in tables.items()}
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        if world.rank:  # on a host that does not see rank 0's disk, this rank made it
            with suppress(OSError):
                scratch.rmdir()
