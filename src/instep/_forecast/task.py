"""What a rank is sent: the settings, where the scaled table is, and which windows it has."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from instep._data import Split
from instep._forecast import results
from instep._forecast.preparation import Prepared, candidates, table_dtype
from instep._forecast.settings import Settings
from instep._forecast.table import TableFile
from instep._ranks.world import World


@dataclass(frozen=True)
class Task:
    settings: Settings
    folder: Path
    traces: Path  # each rank's, until they are merged
    tables: dict[str, TableFile]
    split: Split
    columns: list[str]
    scale: NDArray[np.float64]  # of the table
    deviation: NDArray[np.float64]  # of the training rows
    features: int
    adjacency: NDArray[np.float64] | None
    season: int | None
    step_seconds: float | None
    example_starts: NDArray[np.int64]  # the windows that the report plots
    opening_result: dict[str, Any]  # result.json until the job ends

    @classmethod
    def of(
        cls, prepared: Prepared, data: Any, folder: Path, scratch: Path, tables: dict[str, TableFile]
    ) -> "Task":
        dataset = prepared.dataset
        return cls(
            settings=prepared.settings,
            folder=folder.absolute(),
            traces=scratch / "traces",
            tables=tables,
            split=prepared.split,
            columns=dataset.columns,
            scale=prepared.scaling.scale,
            deviation=prepared.standard.scale,
            features=dataset.features,
            adjacency=dataset.adjacency,
            season=dataset.season,
            step_seconds=dataset.step_seconds,
            example_starts=results.example_starts(prepared),
            opening_result=results.opening_result(prepared, data, folder),
        )


def write_tables(prepared: Prepared, prefix: Path) -> dict[str, TableFile]:
    """The scaled values by dtype, and under "bool" which of them were observed."""
    settings, dataset, prefix = prepared.settings, prepared.dataset, prefix.absolute()
    tables = {
        dtype: TableFile.write(prefix.with_suffix(f".{dtype}"), dataset.values, dtype, prepared.scaling.apply)
        for dtype in {table_dtype(model, settings.precision) for model in candidates(settings)}
    }
    if dataset.observed is not None:
        tables["bool"] = TableFile.write(prefix.with_suffix(".bool"), dataset.observed, "bool")
    return tables


@contextmanager
def tables_of_host(prepared: Prepared, scratch: Path, world: World) -> Iterator[dict[str, TableFile]]:
    """The first rank of each host writes the tables, and the others of that host map them."""
    own = write_tables(prepared, scratch / f"table-{world.rank}") if world.local_rank == 0 else {}
    try:
        offer = {"host": world.host, "paths": {dtype: str(table.path) for dtype, table in own.items()}}
        offers = world.gather_values(offer, name="tables")[: world.rank + 1]
        paths = [other["paths"] for other in offers if other["host"] == world.host and other["paths"]][-1]
        yield {
            dtype: TableFile(Path(path), prepared.dataset.values.shape, dtype)
            for dtype, path in paths.items()
        }
    finally:
        for table in own.values():
            table.path.unlink(missing_ok=True)
        with suppress(OSError):
            scratch.rmdir()
