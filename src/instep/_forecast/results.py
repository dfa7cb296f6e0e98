"""Write what a job leaves behind: result.json, the forecasts to plot, the trace and the report."""

import logging
import platform
from contextlib import suppress
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from instep import __version__
from instep._base.errors import InputError
from instep._base.files import to_json, write_json, write_text
from instep._forecast import layout
from instep._forecast.preparation import Prepared
from instep._forecast.request import as_paths
from instep._ranks.watchdog import failure
from instep._ranks.world.threads import job_cores
from instep._report import diagnose, merge_traces, write_report
from instep._training.checkpoints import Checkpoints, decode

logger = logging.getLogger(__name__)

_MOST_EXAMPLES = 8
_MOST_EXAMPLE_CELLS = 60_000


def opening_result(prepared: Prepared, data: Any, folder: Path) -> dict[str, Any]:
    """It says `interrupted` from the start, which stays true if the job is killed outright."""
    paths = as_paths(data)
    config = prepared.settings.to_mapping()
    config |= {"data": paths and [_absolute(path) for path in paths], "out": str(folder)}
    if config["graph"] and Path(config["graph"]).exists():
        config["graph"] = _absolute(config["graph"])
    return {
        "format": layout.FORMAT,
        "status": "interrupted",
        "name": folder.resolve().name,
        "config": config,
        "system": _system(),
        "data": prepared.description(),
        "scaling": prepared.scaling.to_json() | {"deviation": prepared.standard.scale.tolist()},
        "history": [],
    }


def example_starts(prepared: Prepared) -> NDArray[np.int64]:
    """Evenly spaced windows of the last part that has any: not picked for looking good."""
    split, settings = prepared.split, prepared.settings
    windows = next(part for part in (split.test, split.val, split.train) if len(part))
    cells = (settings.lookback + settings.horizon) * len(prepared.dataset.columns)
    count = min(len(windows), _MOST_EXAMPLES, max(2, _MOST_EXAMPLE_CELLS // cells))
    return windows.starts((2 * np.arange(count) + 1) * len(windows) // (2 * count))


def write_done(
    folder: Path, traces: Path, opening: dict[str, Any], outcome: dict[str, Any], prepared: Prepared
) -> None:
    forecasts = _forecasts(prepared, outcome.pop("examples"), outcome.pop("half_width", None))
    write_text(folder / layout.FORECASTS, to_json(forecasts, indent=None))
    result: dict[str, Any] = opening | outcome
    result |= {"status": "done", "system": opening["system"] | outcome["system"]}
    threads, system = result["ranks"][0]["threads"], result["system"]
    result["config"] |= {"threads": threads, "backend": system["backend"]}
    result["config"]["device"] = system["device"].partition(":")[0]
    if prepared.dataset.adjacency is not None:
        result["data"]["graph"] = _edges(prepared.dataset.adjacency)
    result["speed"]["read_seconds"] = prepared.seconds
    if system["device"] == "cpu":
        dtype = "float64" if prepared.settings.precision == "fp64" else "float32"
        result["speed"]["gemm_flops_per_second"] = _gemm_rate(threads, dtype)
    result["diagnosis"] = diagnose(result)
    failure.set_aside(folder)
    _write(folder, traces, result)


def write_unfinished(folder: Path, traces: Path, opening: dict[str, Any], status: str) -> None:
    """As far as it can: the disk may be what failed, and the first error is the one to report."""
    with suppress(OSError, InputError):
        checkpoints = folder / layout.CHECKPOINTS
        content = Checkpoints(checkpoints).latest()
        history = decode(content, checkpoints)[0].history if content else []
        _write(folder, traces, opening | {"status": status, "history": history})


def _write(folder: Path, traces: Path, result: dict[str, Any]) -> None:
    write_json(folder / layout.RESULT, result)
    if any(traces.glob("rank-*.json")):
        merge_traces(traces, folder / layout.TRACE)
    try:
        write_report([folder], folder / layout.REPORT)
    except (InputError, OSError) as error:
        logger.warning("The run is saved, but not its report: %s Try: instep report %s", error, folder)


def _forecasts(
    prepared: Prepared, scaled: NDArray[np.floating], half_width: NDArray[np.float32] | None
) -> dict[str, Any]:
    dataset, settings = prepared.dataset, prepared.settings
    length = settings.lookback + settings.horizon
    shown = slice(max(1, _MOST_EXAMPLE_CELLS // (length * len(scaled))))
    bounds = dataset.series_bounds()
    examples = []
    for start, forecast in zip(example_starts(prepared), prepared.scaling.undo(scaled), strict=True):
        rows = slice(start, start + length)
        truth = dataset.values[rows, shown]
        if dataset.observed is not None:
            truth = np.where(dataset.observed[rows, shown], truth, np.nan)
        examples.append(
            {
                "series": dataset.series[np.searchsorted(bounds, start, side="right") - 1],
                "times": dataset.time_labels(np.arange(start, start + length)),
                "truth": truth.T.tolist(),
                "forecast": forecast[:, shown].T.tolist(),
            }
        )
    if half_width is not None:
        for example, width in zip(examples, half_width * prepared.scaling.scale, strict=True):
            example["half_width"] = width[:, shown].T.tolist()
    return {"format": layout.FORMAT, "columns": dataset.columns[shown], "examples": examples}


def _edges(adjacency: NDArray[np.float64]) -> dict[str, Any]:
    rows, columns = np.nonzero(adjacency)
    weights = adjacency[rows, columns].tolist()
    return {"nodes": len(adjacency), "from": rows.tolist(), "to": columns.tolist(), "weight": weights}


def _gemm_rate(threads: int, dtype: str) -> float:
    """Floating-point operations a second in a matrix product, on one rank's threads."""
    size = 384 * round(threads ** (1 / 3))
    matrix, product = np.ones((size, size), dtype), np.empty((size, size), dtype)
    best = float("inf")
    with threadpool_limits(threads, "blas"):
        for _ in range(6):
            started = perf_counter()
            np.matmul(matrix, matrix, out=product)
            best = min(best, perf_counter() - started)
    return 2 * size**3 / best


def _system() -> dict[str, Any]:
    cpu = platform.machine()
    with suppress(OSError, StopIteration), Path("/proc/cpuinfo").open() as lines:
        cpu = next(line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return {
        "instep": __version__,
        "python": platform.python_version(),
        "platform": f"{platform.system()} {platform.release()} {platform.machine()}",
        "cpu": cpu,
        "cores": job_cores(),
    }


def _absolute(path: str) -> str:
    return path if "://" in path else str(Path(path).expanduser().absolute())
