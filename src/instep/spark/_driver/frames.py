"""Check a DataFrame's columns on the driver, and have Spark send each rank its rows in a fixed order."""

from typing import Any

from pyspark.sql import functions as F
from pyspark.sql import types as T

from instep._base.errors import InputError, suggest
from instep._base.spark_vectors import VECTOR_FIELDS
from instep.spark._columns import KEY, MARK
from instep.spark._settings import Settings


def field_of(frame: Any, name: str) -> Any:
    count = frame.columns.count(name)
    if not count:
        raise InputError(f"The DataFrame has no column {name!r}. {suggest(name, frame.columns)}")
    if count > 1:
        raise InputError(f"The DataFrame has {count} columns named {name!r}. Rename or drop the others.")
    return frame.schema[name]


def named(name: str) -> Any:
    """The column, whatever dots or backticks its name has."""
    return F.col(f"`{name.replace('`', '``')}`")


def numeric(frame: Any, name: str) -> Any:
    """The column in a form that `_columns.decode` reads."""
    kind = inner = field_of(frame, name).dataType
    if isinstance(kind, T.UserDefinedType) and _is_vector(kind.sqlType()):
        return F.unwrap_udt(named(name))
    while isinstance(inner, T.ArrayType):
        inner = inner.elementType
    if not (_is_vector(kind) or isinstance(inner, T.NumericType | T.BooleanType)):
        raise InputError(
            f"Column {name!r} holds {kind.simpleString()}, and a model takes numbers, arrays of numbers or "
            "vectors. Cast it, or encode it first, as StringIndexer does."
        )
    return named(name)


def arrange(frame: Any, settings: Settings, ranks: int) -> Any:
    """One partition for each rank, with columns "0", "1"..., then KEY and MARK.

    A row's key is a hash of its content, and each rank gets a range of keys, sorted. So the ranks' rows, end
    to end, are in an order that depends on neither the partitions nor the ranks. Rows that tie are equal.
    Those marked for validation come last on each rank.
    """
    columns = [numeric(frame, name).alias(str(place)) for place, name in enumerate(settings.columns)]
    mark = F.lit(False)
    if name := settings.validation_column:
        kind = field_of(frame, name).dataType
        if not isinstance(kind, T.NumericType | T.BooleanType):
            raise InputError(f"The validation column {name!r} holds {kind.simpleString()}. Give booleans.")
        mark = named(name).cast("boolean")
    chosen = frame.select(*columns, mark.alias(MARK))
    keyed = chosen.withColumn(
        KEY, F.shiftrightunsigned(F.xxhash64(F.lit(str(settings.seed)), *chosen.columns), 1)
    )
    owner = F.shiftright(F.shiftright(F.col(KEY), 32) * ranks, 31).cast("int")

    return keyed.repartitionById(ranks, owner).sortWithinPartitions(*([MARK] if name else []), KEY)


def _is_vector(kind: Any) -> bool:
    return isinstance(kind, T.StructType) and kind.fieldNames() == VECTOR_FIELDS
