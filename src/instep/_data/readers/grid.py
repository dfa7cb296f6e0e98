"""GridSTAGE scenarios: a folder for each, with the struct PMU in PMUData.mat."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from instep._base.errors import InputError, listing
from instep._base.spelling import setting
from instep._data.limits import MAX_NODES, check_shape
from instep._data.options import ReadOptions
from instep._data.parts import NUMBER, Part, Rows, Stamps
from instep._data.readers import matlab
from instep._data.series.graphs import among, undirected
from instep._data.sources.files import Source

KIND = "grid"
FILE = "PMUData.mat"
_FEATURES = ("f", "Vm")


def recognises(source: Source) -> bool:
    if _has_usual_name(source):
        return True
    if source.folder is None:
        return matlab.is_mat(source) or source.suffix == ".mat"
    return matlab.is_mat(source) and "PMU" in matlab.variable_names(source)


def parts(source: Source, options: ReadOptions) -> Iterator[Part]:
    if not matlab.is_mat(source):
        raise InputError(f"{source} is not a MAT file of version 5 or later. Save it again with -v7.")
    found = matlab.load(
        source, ["PMU", "fmeas_con", "PMU_SamplingFreq", "synthetic"], (*_FEATURES, "TimeStamps", "Id")
    )
    pmu = found.get("PMU")
    if not isinstance(pmu, dict):
        raise InputError(
            f"{source} has no struct PMU: it holds {listing(matlab.variable_names(source))}. Give a "
            f"scenario's {FILE}, or the folder of scenarios. A file with a graph goes after "
            f"{setting('graph')}."
        )
    frequency, voltage = (_matrix(pmu, name, source) for name in _FEATURES)
    if frequency.shape != voltage.shape:
        raise InputError(
            f"{source}: PMU.f is {frequency.shape} and PMU.Vm is {voltage.shape}. They must be alike."
        )
    rows, width = frequency.shape
    check_shape(source, rows, 2 * width)
    buses, columns = _buses(found, width, source)
    if "TimeStamps" in pmu:
        times = _matrix(pmu, "TimeStamps", source).ravel()
    else:
        times = np.arange(1, rows + 1) / float(np.append(found.get("PMU_SamplingFreq", []), 50)[0])
    if len(times) != rows or not np.isfinite(times).all():
        raise InputError(f"{source}: PMU.TimeStamps must be {rows} finite times, one for each row of PMU.f.")
    yield Part(
        str(source),
        str(source.path.absolute().parent) if _has_usual_name(source) else source.stem,
        [f"{name}_{bus}" for name in _FEATURES for bus in buses],
        [Rows(np.hstack([frequency[:, columns], voltage[:, columns]]), Stamps({NUMBER: times}))],
        time_column="time",
        notes=["This data is synthetic."] if "synthetic" in found else [],
        features=len(_FEATURES),
        adjacency=_branches(pmu.get("Id"), buses),
        nodes=buses - 1,
    )


def _has_usual_name(source: Source) -> bool:
    return source.plain_path.name.lower() == FILE.lower()


def _matrix(pmu: dict[str, Any], name: str, source: Source) -> np.ndarray:
    value = pmu.get(name)
    if not (
        isinstance(value, np.ndarray) and value.dtype.kind in "iuf" and value.ndim in (1, 2) and value.size
    ):
        raise InputError(
            f"{source}: PMU.{name} is absent, or is not a matrix of real numbers. Export it again."
        )
    return value.reshape(len(value), -1).astype(np.float64, copy=False)


def _buses(found: dict[str, Any], width: int, source: Source) -> tuple[np.ndarray, np.ndarray]:
    """The buses that have a PMU, from 1, and their columns. A file may have a column for every bus."""
    table = found.get("fmeas_con")
    if not isinstance(table, np.ndarray) or table.ndim != 2 or table.shape[1] < 2:
        return np.arange(1, width + 1), np.arange(width)
    buses = np.nan_to_num(table[:, 1]).astype(np.int64)
    if buses.min(initial=1) >= 1 and len(set(buses)) == len(buses) > 0:
        if buses.max() <= width:
            return buses, buses - 1
        if len(buses) == width:
            return buses, np.arange(width)
    raise InputError(
        f"{source}: fmeas_con lists the buses {listing(buses)}, and PMU.f has {width} columns. "
        "Its second column must list each bus with a PMU once, from 1."
    )


def _branches(names: Any, buses: np.ndarray) -> np.ndarray | None:
    """The graph that the names of the measured currents give: I_1_2 flows from bus 1 to bus 2."""
    if not isinstance(names, np.ndarray) or names.dtype != object:
        return None
    text = " ".join(
        str(word) for cell in names.flat for name in np.ravel(cell) for word in np.ravel(name).tolist()
    )
    ends = np.array(re.findall(r"I_([1-9][0-9]{0,5})_([1-9][0-9]{0,5})", text), np.int64) - 1
    size = max(ends.max(initial=0) + 1, buses.max())
    if not len(ends) or size > MAX_NODES:
        return None
    matrix = np.zeros((size, size))
    matrix[ends[:, 0], ends[:, 1]] = 1
    return among(undirected(matrix), buses - 1)
