"""From a request to a finished run, on ranks that it starts or that a launcher started."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from instep._base.errors import InputError, InstepError
from instep._base.spelling import command, setting
from instep._forecast.config.request import Request, as_paths
from instep._forecast.config.settings import Settings, decides_result
from instep._forecast.config.trust import note_trained
from instep._forecast.fit.folder import claimed, earlier_result
from instep._ranks.launch import Ranks, run_here
from instep._ranks.watchdog import failure
from instep._ranks.world import World, failing_together, init, placement
from instep._ranks.world.threads import limited_threads
from instep._runs import names
from instep._runs.claims import from_rank_0
from instep._runs.result import Outcome, Result, read_result

# What needs NumPy or Arrow is imported after the ranks are started, while they import torch.
if TYPE_CHECKING:
    from instep._data.shares.division import Division
    from instep._forecast.fit.task import Task
    from instep._forecast.problem.preparation import Prepared

logger = logging.getLogger(__name__)


class Finished(NamedTuple):
    folder: Path
    result: Result
    trusted: bool  # the caller named the model, so its module may be imported


def train(request: Request, check: "Callable[[Prepared], object]" = id) -> Finished:
    """`check` may refuse the problem before any training, unless only ranks of its own read the data."""
    if placement().size == 1:
        return _train_on_own_ranks(request, check)
    world = _join(request)
    with (
        failing_together(),
        world.phase("startup"),
        _with_threads(world, _runtime(request.settings)["threads"]),
    ):
        return _train_as_one_of_many(request, world, check)


def own_ranks(settings: Settings) -> Ranks:
    return Ranks(
        settings.ranks or 1,
        preload=["torch", "instep._forecast.fit.rank"],
        max_restarts=settings.max_restarts,
        min_ranks=settings.min_ranks,
        **_runtime(settings),
    )


def _train_on_own_ranks(request: Request, check: "Callable[[Prepared], object]") -> Finished:
    asked, earlier = request, earlier_result(request.settings)
    request = request.continuing(earlier)
    settings = request.settings
    count = settings.ranks or 1
    ranks = None
    with ExitStack() as stack:
        if count > 1 or settings.max_restarts or settings.min_ranks:
            ranks = stack.enter_context(own_ranks(settings))
        from instep._data.spilling import on_disk
        from instep._forecast.fit.task import Task, write_tables
        from instep._forecast.problem.preparation import divided

        data = stack.enter_context(on_disk(request.data, settings.out or Path(settings.runs_folder, "run")))
        if ranks and count > 1 and (division := divided(data, settings)):
            held = stack.enter_context(claimed(settings, earlier))
            job = division, as_paths(request.data), settings, earlier, held.path, held.scratch
            failure.set_aside(held.path)
            with _recording_failure(held.path, held.scratch, settings):
                ranks.run(_train_on_a_share, *job, folder=held.path)
        else:
            check(prepared := _prepare(data, settings, count, earlier))
            held = stack.enter_context(claimed(settings, earlier))
            if not _is_done(earlier, held.path):
                tables = write_tables(prepared, held.scratch / "table")
                task = Task.of(prepared, request.data, held.path, held.scratch, tables)
                _run_and_record(partial(_run_own, ranks, task, prepared.seconds), task, prepared)
        was_done = earlier is not None and earlier.get("status") == "done"
        result = read_result(held.path)
        return Finished(held.path, result, was_done and _names_its_model(asked, result))


def _train_on_a_share(
    division: "Division", paths: Any, settings: Settings, earlier: Result | None, folder: Path, scratch: Path
) -> None:
    """A rank's whole job, where the process that started it has not read the data."""
    from instep._forecast.fit.task import Task, tables_of_host

    world = init()
    with ExitStack() as stack:
        with world.phase("read"):
            prepared = _prepare(division, settings, world.size, earlier)
            if _is_done(earlier, folder):
                return
            tables = stack.enter_context(tables_of_host(prepared, scratch / "tables", world))
            task = Task.of(prepared, paths, folder, scratch, tables)
        if world.rank == 0:
            _announce(task, prepared)
        outcome = _train_rank(task)
    if world.rank == 0:
        _record(outcome, task, prepared)


def _join(request: Request) -> World:
    settings = request.settings
    if settings.ranks not in (None, placement().size):
        raise InputError(
            f"{setting('ranks')} is {settings.ranks}, and {placement().launcher} started {placement().size}. "
            f"Leave {setting('ranks')} out under a launcher."
        )
    if settings.max_restarts or settings.min_ranks:
        raise InputError(
            f"{setting('max_restarts' if settings.max_restarts else 'min_ranks')} cannot restart ranks that "
            f"{placement().launcher} started. Use the launcher's own restarts, "
            f"and give {setting('out')} and {setting('resume', True)}."
        )
    world = init(**_runtime(settings))
    for name, held in {"device": world.device.partition(":")[0], "backend": world.backend}.items():
        if getattr(settings, name) not in ("auto", held):
            raise InputError(
                f"{name} is {getattr(settings, name)}, but this process has already joined its job with "
                f"{held}. Give the same {name} to instep.init()."
            )
    return world


@contextmanager
def _with_threads(world: World, threads: int | None) -> Iterator[None]:
    """The script may have called `init` with other threads than this job needs."""
    with ExitStack() as undo:
        if threads and threads != world.threads:
            undo.enter_context(limited_threads(threads))
            undo.callback(setattr, world, "threads", world.threads)
            world.threads = threads
        yield


def _train_as_one_of_many(request: Request, world: World, check: "Callable[[Prepared], object]") -> Finished:
    from instep._data.spilling import on_disk
    from instep._forecast.fit.task import Task, tables_of_host
    from instep._forecast.problem.preparation import divided

    settings = request.settings
    shared = {name: value for name, value in settings.to_mapping().items() if _ranks_must_share(name)}
    world.agree({setting(name): value for name, value in shared.items()}, name="settings")
    earlier = from_rank_0(world, lambda: earlier_result(settings), name="earlier run")
    asked, request = request, request.continuing(earlier)
    with ExitStack() as stack:
        with world.phase("read"), on_disk(request.data) as data:
            division = divided(data, request.settings)
            world.agree({"the series in the files": division and division.digest()}, name="data")
            prepared = _prepare(division or data, request.settings, world.size, earlier)
        world.agree(prepared.description(), name="data")
        check(prepared)

        def take() -> list[str]:
            held = stack.enter_context(claimed(settings, earlier))
            return [str(held.path), str(held.scratch)]

        folder, scratch = map(Path, from_rank_0(world, take, name="folder"))
        if not _is_done(earlier, folder):
            with world.phase("read"):
                tables = stack.enter_context(tables_of_host(prepared, scratch / "tables", world))
                task = Task.of(prepared, request.data, folder, scratch, tables)
            run = partial(run_here, _train_rank, task, folder=folder, **_runtime(settings))
            _run_and_record(run, task, prepared) if world.rank == 0 else run()
        result = from_rank_0(world, lambda: read_result(folder), name="result")
        return Finished(folder, result, _names_its_model(asked, result))


def _names_its_model(request: Request, result: Result) -> bool:
    """Only a model's name that comes from a stored file needs the user's word."""
    stored = {member["name"] for member in (*result["model"]["members"], *result.get("tested", ()))}
    return stored == {request.given.get("model")} or request.settings.trust_code


def _prepare(data: Any, settings: Settings, ranks: int, earlier: Result | None) -> "Prepared":
    from instep._forecast.problem.preparation import prepare

    prepared = prepare(data, settings, ranks)
    if earlier:
        prepared.check_same_as(earlier)
    return prepared


def _is_done(earlier: Result | None, folder: Path) -> bool:
    done = earlier is not None and earlier.get("status") == "done"
    if done:
        logger.info("%s has finished already.", folder)
    return done


def _run_and_record(run: Callable[[], Outcome], task: "Task", prepared: "Prepared") -> None:
    folder = Path(task.opening_result["config"]["out"])  # as the user gave it
    failure.set_aside(folder)
    _announce(task, prepared)
    with _recording_failure(folder, task.traces.parent, task.settings, task.opening_result):
        outcome = run()
    _record(outcome, task, prepared)


def _announce(task: "Task", prepared: "Prepared") -> None:
    folder = Path(task.opening_result["config"]["out"])
    logger.info("%s", prepared.announcement(folder))
    note_trained(folder, task.settings.model)


@contextmanager
def _recording_failure(
    folder: Path, scratch: Path, settings: Settings, opening: Result | None = None
) -> Iterator[None]:
    """With no `opening`, it is what the ranks have written, if they got so far."""
    from instep._forecast.fit import results

    def written() -> tuple[int, int] | None:
        stat = (folder / names.RESULT).stat() if (folder / names.RESULT).exists() else None
        return stat and (stat.st_ino, stat.st_mtime_ns)

    before = written()
    try:
        yield
    except (Exception, KeyboardInterrupt) as error:
        opening = opening or (read_result(folder) if written() != before else None)
        if opening and isinstance(error, KeyboardInterrupt):
            results.write_unfinished(folder, scratch / "traces", opening, "interrupted")
            cause = str(error) or "interrupted."
            raise KeyboardInterrupt(f"{cause} To continue: {_resume_command(folder, settings)}") from None
        if isinstance(error, InputError) and not (opening and written()):
            # Refused before any training: the folder stays free for the corrected command.
            failure.set_aside(folder)
        elif opening:
            results.write_unfinished(folder, scratch / "traces", opening, "failed")
        raise


def _record(outcome: Outcome, task: "Task", prepared: "Prepared") -> None:
    from instep._forecast.fit import results

    folder = Path(task.opening_result["config"]["out"])
    try:
        results.write_done(folder, task.traces, task.opening_result, outcome, prepared)
    except OSError as error:
        raise InstepError(
            f"training has ended, but its results cannot be written to {folder}: {error.strerror}. "
            f"Make room, and run: {_resume_command(folder, task.settings)}"
        ) from error


def _resume_command(folder: Path, settings: Settings) -> str:
    """With the settings that a resumed run does not take from its folder."""
    kept = ["threads", "backend", "device", "checkpoint_every", "max_restarts", "min_ranks", "stall_timeout"]
    if placement().size == 1 and settings.ranks != 1:
        kept.insert(0, "ranks")
    given = {name: value for name in kept if (value := getattr(settings, name)) != getattr(Settings, name)}
    trust = {"trust_code": True} if ":" in settings.model else {}
    return command("train", out=folder, resume=True, **given, **trust)


def _train_rank(task: "Task") -> Outcome:
    """Imports torch in the rank, so that a process which only launches never does."""
    from instep._forecast.fit.rank import train_rank

    return train_rank(task)


def _run_own(ranks: Ranks | None, task: "Task", read_seconds: float) -> Outcome:
    """The outcome, with this process's reading in the ranks' accounts."""
    folder = Path(task.opening_result["config"]["out"])
    if ranks:
        outcome = ranks.run(_train_rank, task, folder=folder)[0]
    else:
        outcome = run_here(_train_rank, task, folder=folder, **_runtime(task.settings))
    for account in outcome["ranks"]:
        seconds = account["seconds"]
        # Started ranks were starting up meanwhile. A rank in this process began its clock afterwards.
        overlap = min(read_seconds, seconds["startup"]) if ranks else 0.0
        added = 0.0 if ranks else read_seconds
        seconds["startup"] -= overlap
        seconds["read"] += overlap + added
        account["utilization"] *= account["wall_seconds"] / (account["wall_seconds"] + added)
        account["wall_seconds"] += added
    return outcome


def _ranks_must_share(name: str) -> bool:
    return name in ("out", "resume") or (decides_result(name) and name != "graph")


def _runtime(settings: Settings) -> dict[str, Any]:
    return {
        "backend": settings.backend,
        "device": os.environ.get("INSTEP_DEVICE", "cpu") if settings.device == "auto" else settings.device,
        # Sums inside a matrix product are ordered by its thread count.
        "threads": 1 if settings.exact else settings.threads,
        "stall_timeout": settings.stall_timeout,
    }
