"""One module for each kind of file. A new reader is one module and one line in READERS."""

from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

from instep._base.errors import InputError, listing
from instep._data.options import ReadOptions
from instep._data.parts import Part
from instep._data.readers import arrays, climate, delimited, excel, grid, parquet
from instep._data.readers.noaa import isd
from instep._data.readers.noaa import tables as noaa_tables
from instep._data.sources import Source


class Reader(Protocol):
    KIND: str  # files of one kind can be read together

    def recognises(self, source: Source) -> bool:
        """By `source.head`; or by the name, so that a damaged file is reported and not skipped."""

    def parts(self, source: Source, options: ReadOptions) -> Iterator[Part]: ...


# The first that recognises a file reads it.
READERS: tuple[Reader, ...] = (
    grid,
    climate,
    isd,
    noaa_tables,
    parquet,
    arrays,
    excel,
    delimited,
)
_KNOWN = "delimited text, Parquet, Arrow, xlsx, .npy, .npz, GridSTAGE's MAT files and NOAA's hourly files"
_PAPERWORK = ("readme", "license", "licence", "scenariodescription", climate.POSITIONS.removesuffix(".csv"))


def choose_readers(
    sources: list[Source], name: str, options: ReadOptions
) -> tuple[list[tuple[Reader, Source]], list[str]]:
    """The files to read, with their readers; and the other files in their folders."""
    graph = options.graph and Path(options.graph).resolve()
    chosen, skipped = [], []
    for source in sources:
        if source.folder and (_is_paperwork(source) or source.path.resolve() == graph):
            continue
        source.peek()
        reader = next((reader for reader in READERS if reader.recognises(source)), None)
        if reader:
            chosen.append((reader, source))
        elif source.folder:
            skipped.append(source)
        else:
            raise InputError(f"{source} is not a kind of file that instep reads. It reads {_KNOWN}.")
    # Beside scenarios or stations, a table is something else; and so is a .txt beside other tables.
    for is_data in (lambda r, s: r.KIND != "table", lambda r, s: s.suffix != ".txt"):
        if any(is_data(*pair) for pair in chosen):
            skipped += [source for reader, source in chosen if source.folder and not is_data(reader, source)]
            chosen = [
                (reader, source) for reader, source in chosen if not source.folder or is_data(reader, source)
            ]
    if not chosen:
        has = f"It holds {listing(source.path.name for source in sources)}"
        raise InputError(f"{name} holds no data that instep reads. {has}, and instep reads {_KNOWN}.")
    for reader, source in chosen:
        if reader.KIND != chosen[0][0].KIND:
            raise InputError(
                f"{chosen[0][1]} is {chosen[0][0].KIND} data, and {source} is {reader.KIND} data. "
                "Give files of one kind."
            )
    return chosen, [source.path.name for source in skipped]


def _is_paperwork(source: Source) -> bool:
    stem = source.path.name.lower().split(".")[0]
    if stem == _PAPERWORK[-1]:
        return climate.has_months(source.path.parent)
    return stem in _PAPERWORK
