"""What the readers of tables hand over."""

from collections import Counter
from collections.abc import Callable

import pyarrow as pa

from instep._base.errors import InputError
from instep._data.arrow_numpy import whole

Cells = dict[str, pa.Array]
# By row, the cells of those that have too few or too many: none for a blank line. In `Cells` they are empty.
Ragged = dict[int, list[str]]
Chunk = Callable[[], tuple[Cells, Ragged]]


class BadRow(Exception):
    """args: the row's number within its chunk, and what is wrong with it."""

    def placed(self, where: object, first_row: int) -> InputError:
        return InputError(f"{where}, row {first_row + self.args[0]}: {self.args[1]}")


def check_distinct(names: list[str], where: object) -> None:
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"{where} has two columns called {twice[0]!r}. Rename one.")


def cells_of(table: pa.Table | pa.RecordBatch) -> Cells:
    """The columns in one piece each, with every kind of text as plain strings."""
    cells = {}
    for name, column in zip(table.schema.names, table.columns, strict=True):
        if pa.types.is_dictionary(column.type):
            column = column.cast(column.type.value_type)
        if str(column.type) in ("large_string", "string_view"):
            column = column.cast(pa.string())
        cells[name] = whole(column)
    return cells
