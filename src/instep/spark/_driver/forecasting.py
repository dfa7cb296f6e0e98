"""Apply a forecast run to a long DataFrame of many series."""

import hashlib
from collections.abc import Sequence
from typing import Any

import cloudpickle
import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql.pandas.types import from_arrow_schema

from instep._base.errors import InputError
from instep._data.names import present
from instep.spark._driver.cluster import classic_session
from instep.spark._driver.frames import field_of, named
from instep.spark._executor.forecasting import FUTURE, HISTORY, LABEL, SeriesForecaster

_PLACE, _ROWS = "place", "instep_rows"


def forecast(
    run: Any,
    frame: Any,
    series_column: str | Sequence[str] | None = None,
    *,
    future: Any = None,
    quantiles: Sequence[float] | None = None,
    **options: Any,
) -> Any:
    """The next `horizon` rows of every series in `frame`, as a lazy DataFrame.

    Args:
        run: What `instep.load` or `instep.train` returned. Executors need not see its folder.
        frame: Rows of many series, in any order. They are read as training read its own.
        series_column: The column, or columns, that tell the series apart. The default is training's.
        future: A DataFrame of the known inputs, by series and time. With no series column it serves every
            series. They may instead be in rows at the end of `frame` whose targets are empty.
        quantiles: Such as (0.1, 0.5, 0.9). Adds `NAME_q0.1` and so on. The default is training's.
        **options: Those of `run.predict`, such as `interval`, `horizon` and `time_column`.
    """
    if not hasattr(run, "predict") or not hasattr(run, "result"):
        raise InputError(f"run is a {type(run).__name__}. Give what instep.load(folder) returns.")
    for name, given in {"frame": frame, "future": frame if future is None else future}.items():
        if not isinstance(given, DataFrame):
            raise InputError(f"{name} is not a Spark DataFrame. Make one with spark.createDataFrame.")
    classic_session(frame.sparkSession)
    stored = run.result.get("layout") or run.result["config"]  # Runs of format 1 kept only their flags.
    names = _key_names(frame, series_column or stored.get("series_column"))
    keys = [field_of(frame, name) for name in names]
    rows = _labelled(frame, keys, HISTORY)
    first = rows.select(LABEL).first()
    if first is None:
        raise InputError(
            "The DataFrame has no rows to forecast from. Check the filters and joins that make it."
        )
    if future is not None:
        future = _for_each_series(
            future, frame, names, options.get("time_column") or stored.get("time_column")
        )
        rows = rows.unionByName(_labelled(future, keys, FUTURE), allowMissingColumns=True)
    pickled = cloudpickle.dumps(run)
    digest = hashlib.sha256(pickled).hexdigest()
    forecaster = SeriesForecaster(pickled, digest, names, options | {"quantiles": quantiles})

    one_series = rows.where(F.col(LABEL) == first[0]).repartition(1).sortWithinPartitions(_PLACE)
    answer = one_series.mapInArrow(
        lambda batches: forecaster.probe(batches), "schema binary, error string"
    ).first()
    if answer.error:
        raise InputError(answer.error)
    made = pa.ipc.read_schema(pa.py_buffer(answer["schema"]))
    schema = from_arrow_schema(made, prefer_timestamp_ntz=True)
    schema = type(schema)([*keys, *schema.fields])
    grouped = rows.repartition(LABEL).sortWithinPartitions(LABEL, _PLACE)
    return grouped.mapInArrow(lambda batches: forecaster.forecasts(batches, made), schema)


def _key_names(frame: Any, given: str | Sequence[str] | None) -> list[str]:
    if not given or (given == "none" and given not in frame.columns):
        raise InputError("Give series_column: the column that tells the DataFrame's series apart.")
    if not isinstance(given, str):
        return list(given)
    return [given] if given in frame.columns else given.split(",")


def _labelled(frame: Any, keys: list[Any], side: str) -> Any:
    """Keys go to the reader as one label, which it cannot take for a number, and which its errors can show.

    The columns travel in a struct, so that a union with the other side changes none of their types.
    """
    own = [named(field_of(frame, key.name).name).try_cast(key.dataType).alias(key.name) for key in keys]
    label = F.to_json(F.struct(*own), {"ignoreNullFields": "false"})
    place = F.monotonically_increasing_id()
    return frame.select(label.alias(LABEL), place.alias(_PLACE), F.struct("*").alias(side))


def _for_each_series(future: Any, frame: Any, keys: list[str], time_column: str | None) -> Any:
    """A future that lacks a series column serves each of its values. The reader would average repeats."""
    lacking = [key for key in keys if key not in future.columns]
    if not lacking:
        return future
    own = [*present(time_column, future.columns), *(key for key in keys if key not in lacking)]
    if future.groupBy(*map(named, own)).agg(F.count("*").alias(_ROWS)).where(F.col(_ROWS) > 1).first():
        raise InputError(
            f"future has no column {lacking[0]!r}, so it needs one row for each time, and it has more. "
            "Give it the series and time columns that the other rows have."
        )
    return future.crossJoin(frame.select(*map(named, lacking)).distinct())
