"""One rank's whole job: build, fit, score, and on rank 0 save the model."""

import logging
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import torch

from instep._base.errors import InputError
from instep._base.files import write_json
from instep._engines.build import build, flops_per_window
from instep._engines.cuda.device import gemm_rate, has_room
from instep._forecast import intervals, layout
from instep._forecast.batches import Part
from instep._forecast.fitting import Fit, Fitter
from instep._forecast.preparation import candidates, table_dtype
from instep._forecast.scoring import Units, score
from instep._forecast.task import Task
from instep._forecast.tensor_files import write_tensors
from instep._models.contract import ModelSpec, Network, Solver, Windows
from instep._ranks.world import World, init
from instep._training.checkpoints import Checkpoints
from instep._training.loop import Diverged

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Candidate:
    spec: ModelSpec
    model: Network | Solver
    train: Part
    val: Part
    test: Part


def train_rank(task: Task) -> dict[str, Any]:
    """The parts of result.json that the ranks know, and under `examples` the forecasts to plot."""
    world, settings = init(), task.settings
    if settings.profile:
        world.start_trace(task.traces)
    units = Units(task.columns, task.scale / task.deviation, task.scale)
    try:
        with world.phase("startup"):
            built = _build(task, world)
            if world.rank == 0:
                write_json(task.folder / layout.RESULT, task.opening_result)
        with world.phase("other"):  # Under a launcher, gaps between phases would count as start-up.
            fits = _fit(built, task, units, world)
        best = min(fits, key=lambda name: fits[name].val_mse)
        if settings.model == "auto":
            logger.info("Keeping %s, which is the best on validation.", best)
        with world.phase("evaluate"):
            outcome = _assess_and_save(built[best], task, units, world)
    finally:
        if settings.profile:
            world.finish_trace()
    outcome |= _summary(built[best], fits[best], task, world)
    if settings.model == "auto":
        outcome["candidates"] = [
            {"model": name, "val_mse": fit.val_mse, "seconds": fit.seconds} for name, fit in fits.items()
        ]
    account = world.account()
    if first_step := next(iter(fits.values())).first_step_ended:
        outcome["speed"]["first_step_seconds"] = account["wall_seconds"] - (perf_counter() - first_step)
    account["windows"] = sum(fit.windows for fit in fits.values())
    if world.device != "cpu":
        account["peak_device_bytes"] = torch.cuda.max_memory_reserved(world.device)
        if world.rank == 0:
            outcome["system"]["gpu"] = torch.cuda.get_device_name(world.device)
            outcome["speed"]["gemm_flops_per_second"] = gemm_rate(world.device, settings.precision)
    outcome["ranks"] = world.gather_values(account, name="accounts")
    return outcome if world.rank == 0 else {}


def _build(task: Task, world: World) -> dict[str, Candidate]:
    settings = task.settings
    with world.phase("read"):
        tables = _tables(task, world.device)
    if settings.exact and world.device != "cpu":
        torch.backends.cudnn.deterministic = True
    window = settings.lookback, settings.horizon
    options = {"features": task.features, **(settings.model_options or {})}
    built: dict[str, Candidate] = {}
    for name in candidates(settings):
        spec = ModelSpec(name, len(task.columns), *window, settings.anchor, task.adjacency, options)
        try:
            model = build(
                spec,
                framework=settings.framework,
                engine=settings.engine,
                precision=settings.precision,
                device=world.device,
                seed=settings.seed,
            )
        except InputError as error:
            if settings.model != "auto" or (name == candidates(settings)[-1] and not built):
                raise
            logger.info("auto leaves out %s: %s", name, error)
            continue
        rows = tables[table_dtype(name, settings.precision)]
        parts = task.split.train, task.split.val, task.split.test
        built[name] = Candidate(
            spec, model, *(Part(part, rows, tables.get("bool"), *window) for part in parts)
        )
    return built


def _tables(task: Task, device: str) -> dict[str, torch.Tensor]:
    tables = {dtype: table.tensor() for dtype, table in task.tables.items()}
    size = sum(table.nbytes for table in tables.values())
    if device != "cpu" and not has_room(device, size):
        logger.warning(
            "The data (%.1f GB) would crowd %s, so each batch is copied there.", size / 1e9, device
        )
        return tables
    return {dtype: table.to(device) for dtype, table in tables.items()}


def _fit(built: dict[str, Candidate], task: Task, units: Units, world: World) -> dict[str, Fit]:
    choosing = task.settings.model == "auto"
    fits = {}
    for name, candidate in built.items():
        checkpoints = Checkpoints(task.folder / layout.CHECKPOINTS / (name if choosing else ""))
        fitter = Fitter(candidate.train, candidate.val, units, task.settings, world)
        if choosing:
            logger.info("Trying %s.", name)
        try:
            fits[name] = fitter.fit(candidate.model, checkpoints)
        except Diverged as error:
            if not fits:
                raise
            logger.warning("auto leaves out %s: %s", name, error)
            continue
        if choosing:
            logger.info("%s has a validation MSE of %.4g", name, fits[name].val_mse)
    return fits


def _assess_and_save(chosen: Candidate, task: Task, units: Units, world: World) -> dict[str, Any]:
    model, outcome = chosen.model, dict[str, Any]()
    bands = intervals.calibrate(model.predict, chosen.val, world) if len(chosen.val) else None
    if len(chosen.test):
        widths = {"0.9": bands.half_widths(0.9)} if bands else None
        outcome["test"] = score(
            model.predict, chosen.test, units, world, season=task.season, half_widths=widths
        )
    if world.rank == 0:
        shown = Windows(chosen.test.rows, torch.from_numpy(task.example_starts), task.settings.lookback)
        outcome["examples"] = model.predict(shown).cpu().numpy()
        with world.phase("checkpoint"):
            write_tensors(task.folder / layout.WEIGHTS, model.state())
            write_tensors(task.folder / layout.SAMPLES, {"windows": shown.copied_out()})
            if bands:
                bands.save(task.folder / layout.INTERVALS)
                outcome["half_width"] = bands.half_widths(0.9)(shown).cpu().numpy()
    findings = getattr(model, "findings", None)
    return outcome | (findings(task.step_seconds) if findings else {})


def _summary(chosen: Candidate, fit: Fit, task: Task, world: World) -> dict[str, Any]:
    model, spec = chosen.model, chosen.spec
    engine = getattr(model, "engine", "reference")
    timed = fit.history[1:] or fit.history
    run_length = (engine == "fast" and task.settings.run_length) or 1
    windows = min(task.settings.batch_size or 0, len(chosen.train)) // world.size
    may_expand = getattr(model, "may_expand", False) and chosen.train.scored is None
    speed = {
        "windows_per_second": len(chosen.train) * len(timed) / sum(entry["train_seconds"] for entry in timed),
        "steps": fit.steps,
        "flops_per_window": flops_per_window(spec, run_length, windows if may_expand else 0),
    }
    if isinstance(model, Network):
        parameters, speed["gradient_bytes"] = model.weights.numel(), model.gradient.nbytes
    else:
        parameters = sum(tensor.numel() for tensor in model.state().values())
    return {
        "model": {
            "name": spec.name,
            "engine": engine,
            "parameters": parameters,
            "options": dict(spec.options),
        },
        "history": fit.history,
        "best_epoch": fit.best_epoch,
        "skipped_steps": fit.skipped_steps,
        "speed": speed,
        "system": {"torch": str(torch.__version__), "backend": world.backend, "device": world.device},
    }
