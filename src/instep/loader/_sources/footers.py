"""What the footers say: rows, row groups and columns, and whether the files agree."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from hashlib import blake2b
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from instep._base.errors import InputError
from instep._base.parquet_footer import read_footer
from instep.loader._columns import column_name, select
from instep.loader._leaves import Leaf, leaves_of, plain_type
from instep.loader._sources.listing import File
from instep.loader._sources.pages import LeafSchema, leaf_schemas

_TAIL_BYTES = 1 << 16


@contextmanager
def reading(file: File, part: str) -> Iterator[None]:
    """Name the file in whatever the parsers or the storage raise."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:  # Arrow's, Thrift's and every filesystem's own
        cause = " ".join(str(error).split()).rstrip(".") or type(error).__name__
        raise InputError(
            f"{file}: {part} cannot be read: {cause}. Check that the file is whole and can be reached."
        ) from error


class Footer:
    def __init__(self, file: File) -> None:
        with reading(file, "the footer"), file.open() as opened:
            footer = read_footer(lambda start, count: opened.read_at(count, start), file.size, _TAIL_BYTES)
            if footer is None:
                raise InputError(f"{file} {_diagnose(opened.read_at(min(4, file.size), 0))}")
            self._bytes, self.metadata = footer, pq.read_metadata(pa.BufferReader(footer))
        self.digest = blake2b(self._bytes, digest_size=8).digest()

    @cached_property
    def leaf_schemas(self) -> list[LeafSchema]:
        return leaf_schemas(self._bytes)


def _diagnose(start: bytes) -> str:
    if start == b"PAR1":
        return "has no Parquet footer: it is truncated, or still being written. Copy or write it again."
    if start == b"PARE":
        return "is encrypted, which the loader cannot read. Decrypt it first."
    if not start:
        return "is empty (0 bytes), so its writer did not finish. Remove it or write it again."
    return f"is not a Parquet file: it starts with {start!r}. Convert it, or leave it out."


@dataclass(frozen=True, slots=True)
class Summary:
    """All that is kept of a footer, so that memory does not grow with them."""

    file: File
    digest: bytes
    group_rows: tuple[int, ...]
    stored: dict[str, tuple[int, Leaf]]
    with_nulls: tuple[str, ...]

    @property
    def leaves(self) -> list[Leaf]:
        added = {key: value for key, value in self.file.partition.items() if key not in self.stored}
        from_folders = [Leaf((key,), plain_type(value.type)) for key, value in added.items()]
        return [leaf for _, leaf in self.stored.values()] + from_folders


def summarise(file: File) -> Summary:
    footer = Footer(file)
    with reading(file, "the footer"):
        stored = _numbered(
            footer.metadata.schema.to_arrow_schema().remove_metadata().serialize().to_pybytes()
        )
        groups = [footer.metadata.row_group(number) for number in range(footer.metadata.num_row_groups)]
        if len(stored) != footer.metadata.num_columns:
            raise InputError(f"{file} has two columns of the same name. Write it with distinct names.")
        if any(group.num_rows < 0 for group in groups):
            raise ValueError("a row group has a negative number of rows")
        with_nulls = [
            name
            for name, (number, leaf) in stored.items()
            if (pa.types.is_integer(leaf.type) or pa.types.is_boolean(leaf.type))
            and not (leaf.lists or leaf.in_vector)
            and any(_announces_nulls(group.column(number)) for group in groups)
        ]
    with_nulls += [
        name for name, (_, leaf) in stored.items() if pa.types.is_null(leaf.type) and not leaf.lists
    ]
    with_nulls += [key for key, value in file.partition.items() if not value.is_valid]
    return Summary(file, footer.digest, tuple(group.num_rows for group in groups), stored, tuple(with_nulls))


@lru_cache(maxsize=16)
def _numbered(schema: bytes) -> dict[str, tuple[int, Leaf]]:
    """Cached, so that the files of a data set share one copy."""
    leaves = leaves_of(pa.ipc.read_schema(pa.py_buffer(schema)))
    return {leaf.name: (number, leaf) for number, leaf in enumerate(leaves)}


def _announces_nulls(chunk: Any) -> bool:
    statistics = chunk.statistics
    return statistics is not None and statistics.has_null_count and statistics.null_count > 0


def common_leaves(summaries: Sequence[Summary], wanted: Sequence[str] | None) -> list[Leaf]:
    """The leaves to read. Every file must have them, with one type; a column that is all null fits any."""
    kinds = {(id(summary.stored), *summary.file.partition): summary for summary in reversed(summaries)}
    distinct = [summaries[0], *kinds.values()]
    if wanted is None:
        names = (leaf.path[0] for summary in distinct for leaf in summary.leaves)
        wanted = [name for name in dict.fromkeys(names) if not name.startswith("__index_level_")]
    owners = {leaf.name: (leaf, summary) for summary in reversed(distinct) for leaf in summary.leaves}
    agreed = []
    for leaf in select([leaf for leaf, _ in owners.values()], wanted, str(summaries[0].file)):
        agreed.append((leaf, owners[leaf.name][1]))
    for summary in distinct:
        own = {leaf.name: leaf for leaf in summary.leaves}
        for at, (leaf, owner) in enumerate(agreed):
            other = own.get(leaf.name)
            if other is None:
                raise InputError(
                    f"{summary.file} has no column {column_name(leaf)!r}, which {owner.file} has. "
                    "Name the columns that all files share with `columns`."
                )
            if _fits(leaf, other):
                agreed[at] = other, summary if other != leaf else owner
            elif replace(other, lists=leaf.lists) == leaf and len(other.lists) == len(leaf.lists):
                lists = tuple(a if a == b else None for a, b in zip(leaf.lists, other.lists, strict=True))
                agreed[at] = replace(leaf, lists=lists), owner
            elif not _fits(other, leaf):
                raise InputError(
                    f"Column {leaf.name!r} is {leaf} in {owner.file} and {other} in {summary.file}. "
                    "Write them with one type, or leave it out with `columns`."
                )
    return [leaf for leaf, _ in agreed]


def _fits(leaf: Leaf, other: Leaf) -> bool:
    return leaf == other or (pa.types.is_null(leaf.type) and len(leaf.lists) <= len(other.lists))
