"""A table of results, as the kind of frame that the caller passed in."""

import sys
import warnings
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import pyarrow as pa

from instep._data.dataset import Dataset
from instep._data.fields.forecast import as_xarray

_SAMPLE = 100


def as_frame(
    table: pa.Table, like: Any, dataset: Dataset | None = None, alike: Mapping[str, str] | None = None
) -> Any:
    """Arrow for Arrow, Polars for Polars, xarray for the xarray that `dataset` was read from, or else pandas.

    Time and series columns get the types that they have in `like`, so that the two frames join. `alike` gives
    a further column the type of one of those.
    """
    if isinstance(like, list | tuple) and like:
        like = like[0]
    alike = alike or {}
    xarray = sys.modules.get("xarray")
    if dataset and xarray and isinstance(like, xarray.Dataset | xarray.DataArray):
        return as_xarray(table, dataset)
    # Forecasts stay floats, whatever the history was.
    keys = [field.name for field in table.schema if not pa.types.is_floating(field.type)]
    if isinstance(like, pa.Table | pa.RecordBatch | pa.RecordBatchReader):
        return _as_arrow(table, like.schema, keys, alike)
    polars = sys.modules.get("polars")
    if polars and isinstance(like, polars.DataFrame | polars.LazyFrame | polars.Series):
        like = like.to_frame() if isinstance(like, polars.Series) else like
        own = like.lazy().head(_SAMPLE).collect()
        frame = polars.from_arrow(_as_arrow(table, own.to_arrow().schema, keys, alike))
        labels = (polars.Categorical, polars.Enum)
        return frame.cast(
            {name: kind for name, kind in own.schema.items() if name in keys and kind in labels}
        )
    return _as_pandas(table, like, keys, alike)


def _as_arrow(table: pa.Table, schema: pa.Schema, keys: list[str], alike: Mapping[str, str]) -> pa.Table:
    schema = pa.schema(
        [
            *schema,
            *(
                schema.field(b).with_name(a)
                for a, b in alike.items()
                if b in schema.names and a not in schema.names
            ),
        ]
    )
    for name in set(keys) & set(schema.names):
        with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
            column, kind = table[name], schema.field(name).type
            if pa.types.is_temporal(column.type) == pa.types.is_temporal(kind) and _zoned(
                column.type
            ) == _zoned(kind):
                table = table.set_column(table.column_names.index(name), name, column.cast(kind))
    return table


def _zoned(kind: pa.DataType) -> bool:
    return bool(getattr(kind, "tz", None))


def _as_pandas(table: pa.Table, like: Any, keys: list[str], alike: Mapping[str, str]) -> Any:
    import pandas as pd

    frame = table.to_pandas(date_as_object=False)
    if isinstance(like, pd.DataFrame | pd.Series):
        head = pd.DataFrame(like.iloc[-_SAMPLE:])
        levels = {name or "time": head.index.get_level_values(n) for n, name in enumerate(head.index.names)}
        own = levels | {str(name).strip(): column for name, column in head.items()}
        own |= {name: own[model] for name, model in alike.items() if model in own}
        for name in own.keys() & keys:
            with suppress(TypeError, ValueError):
                frame[name] = _typed_like(frame[name], pd.Series(own[name]).dropna(), pd)
    return frame


def _typed_like(column: Any, own: Any, pd: Any) -> Any:
    held = pd.api.types.infer_dtype(own)
    if not pd.api.types.is_datetime64_any_dtype(column):
        typed = column.astype(own.dtype)
        same = typed.dtype == column.dtype or typed.astype(str).tolist() == column.astype(str).tolist()
        return typed if same and not pd.api.types.is_float_dtype(typed) else column
    if isinstance(own.dtype, pd.PeriodDtype):
        return column.dt.to_period(own.dtype.freq)
    if held == "date":
        return column.dt.date if own.dtype == object else column.astype(own.dtype)
    if held == "string":
        return _as_text_like(column, own, pd)
    return column.astype(own.dtype) if pd.api.types.is_datetime64_any_dtype(own) else column


def _as_text_like(times: Any, own: Any, pd: Any) -> Any:
    """In the one format that writes the caller's own times as they are. Else they stay timestamps."""
    with warnings.catch_warnings(action="ignore"):
        guess = pd.tseries.api.guess_datetime_format
        patterns = {guess(own.iloc[-1], dayfirst=first) for first in (False, True)} - {None}
    fitting = [
        pattern
        for pattern in patterns
        if "%Y-%d" not in pattern
        and "%z" not in pattern
        and pd.to_datetime(own, format=pattern, errors="coerce").dt.strftime(pattern).tolist() == own.tolist()
    ]
    if len(fitting) > 1:  # day or month first: the forecast continues the right reading
        fitting.sort(key=lambda pattern: abs(pd.to_datetime(own, format=pattern).max() - times.min()))
    if not fitting:
        return times
    distinct = times.drop_duplicates()
    return times.map(distinct.dt.strftime(fitting[0]).set_axis(distinct)).astype(own.dtype)
