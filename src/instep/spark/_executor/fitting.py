"""What each rank does in a fit."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from instep._base.errors import InputError
from instep._ranks.world import World
from instep.spark._columns import KEY, MARK, Rows, check_same_shape, decode, fitted_shape
from instep.spark._executor.spool import Spool
from instep.spark._freezing import Frozen
from instep.spark._learners.feed import Feed
from instep.spark._learners.subsets import split
from instep.spark._settings import Settings
from instep.spark._store import is_url

if TYPE_CHECKING:
    from instep._training.checkpoints import Checkpoints
    from instep.spark._learners.learner import RowLearner


@dataclass
class Holding:
    """A rank's rows."""

    columns: dict[str, Rows] = field(default_factory=dict)
    counts: list[int] = field(default_factory=lambda: [0, 0])  # unmarked, and marked for validation
    key_sum: int = 0
    seconds: float = 0.0


@dataclass(frozen=True)
class Fitted:
    """What rank 0 sends back."""

    trained: Frozen
    history: list[dict[str, Any]]
    output_widths: list[int]
    ranks: list[dict[str, Any]]


@dataclass(frozen=True)
class Fit:
    framework: str
    precision: str
    settings: Settings
    objects: Frozen  # the model, optimizer, losses and the user's other code, by parameter name
    checkpoints: str | None
    default_batch: bool  # then the weights must not depend on the number of ranks, whatever the model

    def read(self, batches: Iterator[pa.RecordBatch], undo: ExitStack) -> Holding:
        started, held, spools = perf_counter(), Holding(), dict[str, Spool]()
        for batch in filter(len, batches):
            for place, name in enumerate(self.settings.columns):
                rows = decode(name, batch.column(place), self.precision)
                spools[name] = spools.get(name) or Spool(name, rows, undo)
                spools[name].append(rows)
            marked = int(decode(self.settings.validation_column or "", batch[MARK], self.precision)[:].sum())
            held.counts = [held.counts[0] + len(batch) - marked, held.counts[1] + marked]
            held.key_sum += int(batch[KEY].to_numpy().view(np.uint64).sum())
        held.columns = {name: spool.rows() for name, spool in spools.items()}
        held.seconds = perf_counter() - started
        return held

    def do(self, world: World, held: Holding) -> Fitted | None:
        from instep._training.loop import Loop, Schedule
        from instep.spark._learners.learner import Stop

        settings = self.settings
        own_shapes = {name: rows.shape[1:] for name, rows in held.columns.items()}
        counts, shapes, key_sums = zip(
            *world.gather_values([held.counts, own_shapes, held.key_sum], name="row counts"), strict=True
        )
        row_shapes = self._agreed([theirs for theirs in shapes if theirs], list(counts))
        with world.phase("startup"):
            kind = self._learner_class(world)
            objects = self.objects.thaw()
            transform = objects["transformation_fn"]
            if not transform:
                self._check_shapes(row_shapes)
            train, val = split(list(counts), world.rank, settings.validation_fraction)
            feeds = (
                Feed(held.columns, subset, settings, transform, batch_size=size, steps=steps, passes=passes)
                for subset, size, steps, passes in (
                    (train, settings.batch_size, settings.train_steps, settings.passes),
                    (val, settings.val_batch_size, settings.val_steps, 1),
                )
            )
            learner = kind(objects, settings, world, *feeds)
            learner.prepare(row_shapes)
            if self.default_batch:
                learner.keep_batches_whole_if_needed()
        plan = Schedule(settings.epochs, learner.train.steps, learner.train.positions, settings.seed)
        loop = Loop(learner, plan, world, self._checkpoints(learner, sum(key_sums)))
        with suppress(Stop):
            loop.run()
        if loop.progress.epoch > settings.epochs:
            raise InputError(
                f"epochs is {settings.epochs}, but {self.checkpoints} holds this fit at epoch "
                f"{loop.progress.epoch}. Raise epochs, or choose another run_id."
            )
        trained, widths = learner.finish(), learner.output_widths()
        account: dict[str, Any] = world.account() | {"rows": loop.samples}
        account["seconds"]["read"] += held.seconds
        account["wall_seconds"] += held.seconds
        account["utilization"] *= 1 - held.seconds / account["wall_seconds"]
        ranks = world.gather_values(account, name="accounts")
        return Fitted(trained, loop.progress.history, widths, ranks) if trained else None

    def _agreed(self, shapes: list[dict[str, list[int]]], counts: list[list[int]]) -> dict[str, list[int]]:
        if not sum(unmarked for unmarked, _ in counts):
            raise no_rows(self.settings.validation_column if shapes else None)
        for name in self.settings.columns:
            check_same_shape(name, [theirs[name] for theirs in shapes])
        return shapes[0]

    def _check_shapes(self, found: dict[str, list[int]]) -> None:
        settings = self.settings
        for setting, names, shapes in (
            ("input_shapes", settings.features, settings.input_shapes),
            ("label_shapes", settings.labels, settings.label_shapes),
            ("sample_weight_col", [settings.weight] if settings.weight else [], [[-1]]),
        ):
            for name, shape in zip(names, shapes or [], strict=False):
                fitted_shape(name, found[name], shape, setting)

    def _learner_class(self, world: World) -> type["RowLearner"]:
        if self.framework == "torch":
            from instep.spark._learners.torch_learner import TorchLearner

            return TorchLearner
        from instep._engines.keras import setup as keras_setup

        keras_setup.load(world.threads, "KerasEstimator")
        from instep.spark._learners.keras_learner import KerasLearner

        return KerasLearner

    def _checkpoints(self, learner: "RowLearner", key_sum: int) -> "Checkpoints | None":
        """A folder for these rows and settings alone: the folds of a CrossValidator share one run_id."""
        from instep._training.checkpoints import Checkpoints
        from instep.spark._executor.remote_folder import RemoteFolder

        if self.checkpoints is None:
            return None
        deciding = asdict(self.settings) | {"epochs": None, "val_batch_size": None}
        facts = json.dumps([key_sum % 2**64, deciding, learner.description()], sort_keys=True)
        folder = f"{self.checkpoints}/{hashlib.sha256(facts.encode()).hexdigest()[:12]}"
        return Checkpoints(RemoteFolder(folder) if is_url(folder) else Path(folder))


def no_rows(validation_column: str | None = None) -> InputError:
    if validation_column:
        return InputError(
            f"Column {validation_column!r} marks every row for validation. Leave some to train on."
        )
    return InputError("The DataFrame has no rows to train on. Check the filters and joins that make it.")
