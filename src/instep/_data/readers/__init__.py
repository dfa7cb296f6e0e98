"""One module for each kind of file. A new reader is one module and one line in READERS."""

from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Protocol

from instep._base.errors import InputError, listing
from instep._data.options import ReadOptions
from instep._data.parts import Part
from instep._data.readers import (
    arrays,
    climate,
    comtrade,
    delimited,
    excel,
    grid,
    gridded,
    json_tables,
    monash,
    parquet,
)
from instep._data.readers.noaa import isd, isd_lite
from instep._data.readers.noaa import tables as noaa_tables
from instep._data.readers.unread import refuse_known
from instep._data.sources.files import Source


class Reader(Protocol):
    KIND: str  # files of one kind can be read together

    def recognises(self, source: Source) -> bool:
        """By `source.head`; or by the name, so that a damaged file is reported and not skipped."""

    def parts(self, source: Source, options: ReadOptions) -> Iterator[Part]: ...


# The first that recognises a file reads it.
READERS: tuple[Reader, ...] = (
    grid,
    gridded,
    comtrade,
    climate,
    isd_lite,
    isd,
    noaa_tables,
    parquet,
    arrays,
    excel,
    monash,
    json_tables,
    delimited,
)
_KNOWN = (
    "delimited text, Parquet, Arrow, xlsx, JSON, .tsf, .npy, .npz, NetCDF, Zarr, GRIB, COMTRADE, GridSTAGE's "
    "MAT files and NOAA's hourly files"
)
_PAPERWORK = ("readme", "license", "licence", "scenariodescription", climate.POSITIONS.removesuffix(".csv"))


def choose_readers(
    sources: list[Source], name: str, options: ReadOptions
) -> tuple[list[tuple[Reader, Source]], list[str]]:
    """The files to read, with their readers; and the other files in their folders."""
    graph = options.graph and Path(options.graph).resolve()
    chosen, skipped, named = [], [], set()
    for source in sources:
        if source.folder and (_is_paperwork(source) or source.path.resolve() == graph):
            continue
        source.peek()
        if source.folder is None:
            source = _with_settings(source)
            if source.path in named:
                continue
            named.add(source.path)
            refuse_known(source)
        reader = next((reader for reader in READERS if reader.recognises(source)), None)
        if reader:
            chosen.append((reader, source))
        elif source.folder:
            skipped.append(source)
        else:
            raise InputError(f"{source} is not a kind of file that instep reads. It reads {_KNOWN}.")
    # The samples and notes of a COMTRADE record are read with its settings.
    records = {source.stem for reader, source in chosen if reader is comtrade}
    chosen = [(r, s) for r, s in chosen if not _is_companion(s, records)]
    skipped = [source for source in skipped if not _is_companion(source, records)]
    for is_data in _preferences(chosen):
        if any(is_data(*pair) for pair in chosen):
            skipped += [source for reader, source in chosen if source.folder and not is_data(reader, source)]
            chosen = [
                (reader, source) for reader, source in chosen if not source.folder or is_data(reader, source)
            ]
    for source in () if chosen else skipped:
        refuse_known(source)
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


def parts_of(chosen: list[tuple[Reader, Source]], options: ReadOptions) -> Iterator[Part]:
    if chosen[0][0] is gridded:  # whose files may each hold some of the variables
        return gridded.joined_parts([source for _, source in chosen], options)
    return (part for reader, source in chosen for part in reader.parts(source, options))


def _preferences(chosen: list[tuple[Reader, Source]]) -> Iterator[Callable[[Reader, Source], bool]]:
    """Of the files in a folder, which are data and which lie beside it: each test holds if any passes it."""
    yield lambda reader, source: source.suffix != ".json"
    # A list of stations may lie beside a field, and a forecast as NetCDF beside the tables.
    sizes: Counter[str] = Counter()
    for reader, source in chosen if len({reader.KIND for reader, _ in chosen}) > 1 else ():
        sizes[reader.KIND] += source.stored_bytes()
    lesser = {kind for kind in (gridded.KIND, comtrade.KIND) if sizes[kind] < sizes["table"]}
    yield lambda reader, source: reader.KIND not in lesser
    yield lambda reader, source: reader.KIND != "table"
    yield lambda reader, source: source.suffix != ".txt"
    yield lambda reader, source: reader not in (json_tables, monash)


def _with_settings(source: Source) -> Source:
    """A COMTRADE record may be named by its samples."""
    settings = source.sibling(".cfg") if source.suffix in comtrade.COMPANIONS else None
    return settings if settings and comtrade.recognises(settings.peek()) else source


def _is_companion(source: Source, records: set[str]) -> bool:
    return source.suffix in comtrade.COMPANIONS and source.stem in records


def _is_paperwork(source: Source) -> bool:
    stem = source.path.name.lower().split(".")[0]
    if stem == _PAPERWORK[-1]:
        return climate.has_months(source.path.parent)
    return stem in _PAPERWORK
