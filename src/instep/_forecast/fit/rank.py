"""One rank's whole job."""

import logging
from dataclasses import asdict, replace
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
import torch

from instep._base.files import write_json
from instep._engines.build import flops_per_window
from instep._engines.cuda.device import gemm_rate, has_room
from instep._forecast.bands import Bands
from instep._forecast.evaluate.breakdown import breakdown
from instep._forecast.evaluate.contributions import contributions
from instep._forecast.evaluate.scoring import tallied
from instep._forecast.fit import examples
from instep._forecast.fit.blend import Blend
from instep._forecast.fit.recipes import UPDATE_EFFORT, Fit
from instep._forecast.fit.task import StoredTable, Task
from instep._forecast.forecaster import Single
from instep._forecast.problem.parts import Table
from instep._models.blend import point
from instep._models.catalog import BLENDS
from instep._models.contract import Network, Predictor
from instep._ranks.world import World, init
from instep._runs import names
from instep._runs.result import Outcome
from instep._runs.tensors import grouped, read_tensors, write_tensors

logger = logging.getLogger(__name__)


def train_rank(task: Task) -> Outcome:
    """Returns, on rank 0, the parts of result.json that the ranks know."""
    world = init()
    if task.settings.profile:
        world.start_trace(task.traces)
    try:
        with world.phase("startup"):
            blend = Blend(
                task.members, _table(task, world), task.settings, world, task.folder / names.CHECKPOINTS
            )
            if world.rank == 0:
                write_json(task.folder / names.RESULT, task.opening_result)
        # Under a launcher, gaps between phases would count as start-up.
        with world.phase("other"), blend.sharing_the_cores():
            outcome = (_update if task.settings.start_from else _fit)(blend, task, world)
        _store(task, world, names.LEARNT, {"marks": torch.from_numpy(task.marks)})
        if world.rank == 0 and task.upcoming:
            with world.phase("evaluate"):
                outcome["upcoming"] = task.upcoming.forecast(
                    task.folder, task.opening_result, blend.forecaster
                )
    finally:
        if task.settings.profile:
            world.finish_trace()
    outcome |= _summary(blend, task, world)
    return outcome if world.rank == 0 else {}


def _fit(blend: Blend, task: Task, world: World) -> Outcome:
    """The main job: fit, calibrate, score, fit on all rows, store."""
    outcome: Outcome = {"refitted": bool(task.settings.refit)}
    blend.fit()
    with world.phase("evaluate"):
        bands = blend.calibrate("val").with_floor(task.problem.zero, task.floors["train"])
        tested, test = blend.forecaster, blend.part("test")
        if blend.held_out_mse is not None:
            outcome["val_mse"] = blend.held_out_mse
        if len(test):
            tally = tallied(tested.predict, tested.spec, bands, test, world)
            outcome["test"], outcome["breakdown"] = tally.scores(), breakdown(tally)
            outcome["contributions"] = contributions(tested, tally, world)
        outcome["examples"] = _examples(task, blend, bands)
    if task.settings.refit:
        _store(task, world, names.TESTED, grouped({"weights": tested.state(), "bands": bands.state()}))
        outcome["tested"] = [asdict(member) for member in tested.members]
        with world.phase("evaluate"):
            bands = blend.calibrate("held_out").with_floor(task.problem.zero, task.floors["all"])
        if world.rank == 0:
            logger.info("learning the rows that were held out")
        blend.refit()
    _store(task, world, names.WEIGHTS, blend.forecaster.state())
    _store(task, world, names.INTERVALS, bands.state())
    return outcome


def _update(blend: Blend, task: Task, world: World) -> Outcome:
    """The weights between members and the bands stay those that held-out rows gave."""
    parent = Path(task.settings.start_from or "")
    blend.forecaster.load_state(read_tensors(parent / names.WEIGHTS))
    blend.refit(UPDATE_EFFORT)
    bands = Bands.as_given(blend.forecaster.spec)
    if (parent / names.INTERVALS).exists():
        bands = Bands.from_state(read_tensors(parent / names.INTERVALS, "numpy"))
    bands = bands.with_floor(task.problem.zero, task.floors["all"])
    _store(task, world, names.WEIGHTS, blend.forecaster.state())
    _store(task, world, names.INTERVALS, bands.state())
    return {"refitted": True, "examples": _examples(task, blend, bands)}


def _examples(task: Task, blend: Blend, bands: Bands) -> np.ndarray:
    forecaster, inputs = blend.forecaster, blend.part("all").at(task.example_origins).inputs
    forecast, windows = forecaster.predict(inputs), inputs.copied_out()
    offsets = bands.offsets(forecaster.spec, forecast, windows, inputs.beside, examples.LEVELS)
    curves = point(forecast)[..., None] + torch.nn.functional.pad(offsets, (1, 0))
    return bands.floored(curves, windows).cpu().numpy()


def _store(task: Task, world: World, name: str, tensors: dict[str, Any]) -> None:
    if world.rank == 0:
        with world.phase("checkpoint"):
            write_tensors(task.folder / name, tensors)


def _table(task: Task, world: World) -> Table:
    def opened(stored: StoredTable) -> Table:
        tensors = {name: file.tensor() for name, file in stored.files.items()}
        return Table(tensors, task.problem, stored.padding, stored.folds, numbers=stored.numbers)

    with world.phase("read"):
        tables = [opened(stored) for stored in (task.table, task.population) if stored]
        size = sum(tensor.nbytes for table in tables for tensor in table.tensors.values())
        if world.device != "cpu" and not has_room(world.device, size):
            logger.warning(
                "The data (%.1f GB) would crowd %s, so each batch is copied there.", size / 1e9, world.device
            )
        else:
            tables = [
                replace(table, tensors={name: own.to(world.device) for name, own in table.tensors.items()})
                for table in tables
            ]
    if task.settings.exact and world.device != "cpu":
        torch.backends.cudnn.deterministic = True
    return replace(tables[0], population=tables[1] if task.population else None)


def _summary(blend: Blend, task: Task, world: World) -> Outcome:
    """Speed and history are those of the member that took the most steps."""
    settings, forecaster = task.settings, blend.forecaster
    name = max(blend.fits, key=lambda name: blend.fits[name].steps)
    fit, single = blend.fits[name], blend.recipes[name].single
    engine = getattr(single.model, "engine", "reference")
    outcome: Outcome = {
        "model": {
            "name": settings.model,
            "engine": engine,
            "parameters": sum(_parameters(own.model) for own in forecaster.singles),
            "options": dict(single.spec.options),
            "members": [asdict(member) for member in forecaster.members],
        },
        "history": fit.history,
        "best_epoch": fit.best_epoch,
        "skipped_steps": fit.skipped_steps,
        "speed": _speed(fit, blend.recipes[name].single, task, world),
        "system": {"torch": str(torch.__version__), "backend": world.backend, "device": world.device},
    }
    if isinstance(single.model, Network) and settings.precision not in ("fp32", "fp64"):
        outcome["model"]["arithmetic"] = "emulated" if single.model.emulated else "native"
        if single.model.emulated and world.rank == 0:
            logger.warning(
                "%s is emulated here: it shows its accuracy, and not its speed.", settings.precision
            )
    if settings.model in BLENDS:
        outcome["candidates"] = blend.candidates
    for own in forecaster.singles:
        if findings := getattr(own.model, "findings", None):
            outcome |= findings(task.opening_result["data"]["step_seconds"])
    account = world.account()
    if first_step := min(filter(None, (fit.first_step_ended for fit in blend.fits.values())), default=None):
        outcome["speed"]["first_step_seconds"] = account["wall_seconds"] - (perf_counter() - first_step)
    account["windows"] = sum(fit.windows for fit in blend.fits.values())
    if world.device != "cpu":
        account["peak_device_bytes"] = torch.cuda.max_memory_reserved(world.device)
        if world.rank == 0:
            outcome["system"]["gpu"] = torch.cuda.get_device_name(world.device)
            outcome["speed"]["gemm_flops_per_second"] = gemm_rate(world.device, settings.precision)
    outcome["ranks"] = world.gather_values(account, name="accounts")
    return outcome


def _parameters(model: Predictor) -> int:
    return (
        model.weights.numel() if isinstance(model, Network) else sum(map(torch.numel, model.state().values()))
    )


def _speed(fit: Fit, single: Single, task: Task, world: World) -> dict[str, Any]:
    model, timed = single.model, fit.history[1:] or fit.history
    run_length = (getattr(model, "engine", "") == "fast" and task.settings.run_length) or 1
    windows = min(task.settings.batch_size or 0, fit.samples) // world.size
    may_expand = (
        getattr(model, "may_expand", False)
        and "observed" not in (task.population or task.table).files
        and single.spec.scaling == "column"
    )
    seconds = sum(epoch["train_seconds"] for epoch in timed)
    speed = {
        "windows_per_second": fit.samples * len(timed) / seconds if seconds else 0.0,
        "steps": fit.steps,
        "flops_per_window": flops_per_window(single.spec, run_length, windows if may_expand else 0),
    }
    return speed | ({"gradient_bytes": model.gradient.nbytes} if isinstance(model, Network) else {})
