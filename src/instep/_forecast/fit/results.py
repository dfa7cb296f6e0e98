"""Write what a job leaves behind: result.json, the examples, the trace and the report."""

import logging
import platform
from contextlib import suppress
from pathlib import Path
from time import perf_counter
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from instep import __version__
from instep._base.errors import InputError
from instep._base.files import write_json
from instep._base.urls import without_secrets
from instep._forecast.config.request import as_paths
from instep._forecast.fit.examples import write_examples
from instep._forecast.problem.preparation import Prepared
from instep._ranks.watchdog import failure
from instep._ranks.world.threads import job_cores
from instep._report import diagnose, merge_traces, write_report
from instep._runs import names
from instep._runs.result import FORMAT, Outcome, Result
from instep._training.checkpoints import Checkpoints, decode

logger = logging.getLogger(__name__)


def opening_result(prepared: Prepared, data: Any, folder: Path) -> Result:
    """It says `interrupted` from the start, which stays true if the job is killed outright."""
    paths, problem = as_paths(data), prepared.problem
    config = prepared.settings.to_mapping()
    config |= {"data": [_absolute(path) for path in paths] if paths else None, "out": str(folder)}
    for name in ("graph", "start_from"):
        if config[name] and Path(config[name]).exists():
            config[name] = _absolute(config[name])
    return {
        "format": FORMAT,
        "status": "interrupted",
        "name": folder.resolve().name,
        "config": config,
        "system": _system(),
        "data": prepared.description(),
        "problem": problem.to_json(),
        "layout": prepared.dataset.layout.to_json(),
        "scaling": problem.scaling.to_json() | {"deviation": problem.deviation.tolist()},
        "history": [],
    }


def write_done(folder: Path, traces: Path, opening: Result, outcome: Outcome, prepared: Prepared) -> None:
    write_examples(folder, prepared, outcome)
    result = opening.copy()
    result.update(outcome)
    result["status"], result["system"] = "done", opening["system"] | outcome["system"]
    threads, system = result["ranks"][0]["threads"], result["system"]
    result["config"] |= {"threads": threads, "backend": system["backend"]}
    result["config"]["device"] = system["device"].partition(":")[0]
    if prepared.problem.adjacency is not None:
        result["data"]["graph"] = _edges(prepared.problem.adjacency)
    if prepared.settings.model == "dmd" and "modes" not in result:
        from instep._dynamics.modes import modes_of

        result["modes"] = modes_of(prepared.targets, prepared.folds.ranges(prepared.learnt))
    result["speed"]["read_seconds"] = prepared.seconds
    if system["device"] == "cpu":
        dtype = "float64" if prepared.settings.precision == "fp64" else "float32"
        result["speed"]["gemm_flops_per_second"] = _gemm_rate(threads, dtype)
    result["diagnosis"] = diagnose(result)
    failure.set_aside(folder)
    _write(folder, traces, result)


def write_unfinished(
    folder: Path, traces: Path, opening: Result, status: Literal["failed", "interrupted"]
) -> None:
    """As far as it can: the disk may be what failed, and the first error is the one to report."""
    with suppress(OSError, InputError):
        checkpoints = folder / names.CHECKPOINTS
        content = Checkpoints(checkpoints).latest()
        history = decode(content, checkpoints)[0].history if content else []
        _write(folder, traces, opening | {"status": status, "history": history})


def _write(folder: Path, traces: Path, result: Result) -> None:
    write_json(folder / names.RESULT, result)
    if any(traces.glob("rank-*.json")):
        merge_traces(traces, folder / names.TRACE)
    try:
        write_report([folder], folder / names.REPORT)
    except (InputError, OSError) as error:
        logger.warning("The run is saved, but not its report: %s Try: instep report %s", error, folder)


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
    return without_secrets(path) if "://" in path else str(Path(path).expanduser().absolute())
