"""The public loader: its settings, its place in the epoch, and the form of its batches."""

import logging
import warnings
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from copy import copy
from dataclasses import replace
from pathlib import Path
from typing import Any, Self
from weakref import WeakSet

from instep._base.errors import InputError, whole_number
from instep._base.files import check_format
from instep._base.order import BlockOrder, Schedule
from instep._base.order.blocks import MOST_STRETCHES
from instep.loader._batches import budget
from instep.loader._batches.stream import Stream
from instep.loader._columns import Column, column_name, declare, measure, select
from instep.loader._frameworks import converter
from instep.loader._keras import KerasInput
from instep.loader._progress import LOOK_BATCHES, Place, Progress
from instep.loader._ranks import check_agreement, default_threads, find_group
from instep.loader._settings import (
    function_of,
    functions,
    global_batch,
    mapping,
    names,
    own_rank,
    power_of_two,
)
from instep.loader._sources.opening import open_source
from instep.loader._sources.parquet import ParquetSource

log = logging.getLogger(__name__)

STATE_FORMAT = 2
_LOOKS_BEFORE_WARNING = 2

Transform = Callable[[dict[str, Any]], dict[str, Any]]


class Loader(KerasInput):
    """Batches of `(inputs, target)` from Parquet, divided evenly among ranks.

    Every rank takes the same number of steps, and each row goes to one rank once an epoch.

    Args:
        dataset: A file, folder, glob or fsspec URL, a list of them, a pyarrow table or dataset, or a
            pandas frame.
        batch_size: Rows in each rank's batch.
        shuffle: Give a new order each epoch. It depends on the seed, the epoch and the rows' numbers, and
            not on files, row groups or ranks.
        global_batch_size: Rows in all ranks' batches together, in place of `batch_size`.
        seed: The same on every rank.
        seed_fn: Called once, to give the seed.
        parts_per_chunk: Accepted for Merlin's sake. `memory` decides how many rows are mixed.
        global_size: The number of ranks; by default the process group's or the launcher's.
        global_rank: This rank.
        drop_last: Leave out the last global batch if it is short.
        columns: The inputs to read; by default all.
        targets: A column, which then comes as one array, or several, which come as a dict.
        transforms: Functions from a dict of arrays to a dict of arrays, run before the targets are taken out.
        framework: "numpy", "torch", "tensorflow" or "jax".
        device: Where the arrays go, such as "cuda".
        memory: What this rank may use for decoding and shuffling: bytes, or a size such as "512MB".
        window_rows: Rows that all ranks together mix at a time; by default it follows from `memory`.
        stretches: The number of places in the data that a shuffled batch draws from: a power of two.
        interleave: Without `shuffle`, read the stretches side by side too, so that ranks divide the decoding.
        fill_nulls: A number for the nulls of all numeric columns, or a dict of values by column.
        shapes: Lengths for list columns that should come as one array, such as `{"embedding": 128}`.
        threads: Decoding threads; by default this rank's share of the cores.
        storage_options: For fsspec: credentials, endpoint and so on.

    Raises:
        InputError: The data or the settings cannot be used, or the ranks disagree about them.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = None,
        shuffle: bool = False,
        *,
        global_batch_size: int | None = None,
        seed: int = 0,
        seed_fn: Callable[[], int] | None = None,
        parts_per_chunk: int = 1,
        global_size: int | None = None,
        global_rank: int | None = None,
        drop_last: bool = False,
        columns: str | Sequence[str] | None = None,
        targets: str | Sequence[str] | None = None,
        transforms: Transform | Sequence[Transform] | None = None,
        framework: str = "numpy",
        device: Any = None,
        memory: int | str = "1GiB",
        window_rows: int | None = None,
        stretches: int = 16,
        interleave: bool = False,
        fill_nulls: Any = None,
        shapes: Mapping[str, int | Sequence[int | None]] | None = None,
        threads: int | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        group = find_group()
        self.global_size = group.size if global_size is None else whole_number("global_size", global_size)
        self.global_rank = own_rank(global_rank, self.global_size, group.rank, group.size)
        self.global_batch_size = global_batch(batch_size, global_batch_size, self.global_size)
        self._shuffle, self._interleave = bool(shuffle), bool(interleave and not shuffle)
        self._seed = whole_number(
            "seed", seed if seed_fn is None else function_of("seed_fn", seed_fn)(), None
        )
        self._memory = budget.parse_bytes(memory)
        self._window_rows = None if window_rows is None else whole_number("window_rows", window_rows)
        self._stretches = power_of_two("stretches", stretches, MOST_STRETCHES)
        self._threads = default_threads() if threads is None else whole_number("threads", threads)
        self._framework, self._device = framework, device
        converter(framework, device)  # fails now, if it is going to
        self._transforms = functions("transforms", transforms)

        target_names = names("targets", targets)
        wanted = None if columns is None else names("columns", columns) + target_names
        self._source = source = open_source(dataset, wanted, mapping("storage_options", storage_options))
        if not source.leaves:
            raise InputError(
                f"No column of {source.description} is to be read. Name at least one in `columns`."
            )
        self._targets = list(
            dict.fromkeys(map(column_name, select(source.leaves, target_names, source.description)))
        )
        self._declared = declare(source.leaves, source.with_nulls, fill_nulls, mapping("shapes", shapes))
        self._measured: list[Column] | None = None
        self._schedule = Schedule(
            source.rows, self.global_batch_size, ranks=self.global_size, drop_last=bool(drop_last)
        )
        self._maps: list[Callable[..., Any]] = []
        self._epochs = 1
        self._progress = Progress(Place(0, 0))
        self._passes: WeakSet[Generator[Any, None, None]] = WeakSet()
        self._own_pass: Iterator[Any] | None = None

        if group.gather and self.global_size == group.size > 1:
            check_agreement(group.gather(self._report()))
        self._warn_if_empty(self._schedule)
        if (
            self._memory < budget.LEAST_HELD_BYTES
            and isinstance(source, ParquetSource)
            and not self.global_rank
        ):
            log.warning(
                "memory is %.3g MB, which makes the windows small, but the process may grow by more. "
                "The least that can be held while decoding Parquet is memory='%dMB'.",
                self._memory / 10**6,
                budget.LEAST_HELD_BYTES // 10**6,
            )
        if (shuffle or interleave) and self.global_size > self._stretches and self.global_rank == 0:
            log.warning(
                "%d ranks share %d stretches, so they decode the same pages. Give stretches=%d to avoid it.",
                self.global_size,
                self._stretches,
                1 << (self.global_size - 1).bit_length(),
            )

    def __len__(self) -> int:
        """Batches in a whole pass, which is the same on every rank."""
        return self._schedule.steps * self._epochs

    def __iter__(self) -> Iterator[Any]:
        """Begin a pass: from a loaded state if there is one, else from the start of the next epoch."""
        self._own_pass = None
        last = self._progress
        self._progress = Progress(last.next_start, last.looks + 1 if last.is_look else 0)
        if self._progress.looks == _LOOKS_BEFORE_WARNING:
            log.warning(
                "This pass begins with the same rows as the last %d, which were left after at most %d "
                "batches and so did not use up their epoch. For new batches, call next(loader) or keep "
                "one iterator, in place of next(iter(loader)); or call set_epoch.",
                _LOOKS_BEFORE_WARNING,
                LOOK_BATCHES,
            )
        batches = self._run(self._progress)
        self._passes.add(batches)
        return batches

    def __next__(self) -> Any:
        batches, self._own_pass = self._own_pass or iter(self), None
        batch = next(batches)
        self._own_pass = batches
        return batch

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def __reduce__(self) -> tuple[Any, ...]:
        between_passes = {
            "_passes": None,
            "_own_pass": None,
            "_progress": Progress(self._progress.next_start),
        }
        # The default would name `__class__`.
        return object.__new__, (type(self),), self.__dict__ | between_passes

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _passes=WeakSet())
        super().__init__()

    def stop(self) -> None:
        """End the pass, with its threads and buffers. `state_dict` still tells how far it came."""
        self._own_pass = None
        for batches in list(self._passes):
            batches.close()
        self._passes.clear()

    def peek(self) -> Any:
        """The next batch, without using it up. It costs the decoding of a window."""
        epoch, position = self._progress.place if self._passes else self._progress.next_start
        rest = replace(self._schedule, start=position)
        if not rest.steps:
            raise InputError(
                f"There is no batch to peek at: {rest.count - position} rows are left in the epoch."
            )
        batch = rest.batch(0)
        with closing(self._batches(epoch, replace(rest, count=batch.stop, batch_size=len(batch)))) as batches:
            return next(batches)

    def map(self, function: Callable[..., Any]) -> Self:
        """From now on give `function(inputs, target)` in place of each batch. Returns this loader."""
        self._maps = [*self._maps, function_of("The argument of map", function)]
        return self

    def epochs(self, epochs: int = 1) -> Self:
        """A loader like this one whose every pass runs through so many epochs."""
        repeated = copy(self)
        repeated._epochs = whole_number("epochs", epochs)
        return repeated

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's epoch. A state that was loaded for this epoch stays in force."""
        start = self._progress.next_start
        self.stop()
        self._progress = Progress(
            start if epoch == start.epoch else Place(whole_number("epoch", epoch, 0), 0)
        )

    def state_dict(self) -> dict[str, Any]:
        """How far the batches handed out have come. It is plain JSON, and the same on every rank."""
        order = self._order()
        about = {
            "rows": order.count,
            "shuffle": order.shuffle,
            "interleave": order.interleave,
            "seed": order.seed,
        }
        mixing = {"window_rows": order.window_rows if order.shuffle else None, "stretches": order.stretches}
        return {"format": STATE_FORMAT, **self._progress.place._asdict(), **about, **mixing}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from `state`, in its order, at any rank count and batch size."""
        if not isinstance(state, Mapping):
            raise InputError(
                f"The state is a {type(state).__name__}. Give the dict that state_dict() returned."
            )
        check_format(Path("The loader's state"), state.get("format"), STATE_FORMAT)
        state = {"interleave": False, **state}
        fixed = {"rows": self._source.rows, "shuffle": self._shuffle, "interleave": self._interleave}
        for key, own in fixed.items():
            if state.get(key) != own:
                raise InputError(
                    f"The state was saved with {key}={state.get(key)}, and this loader has {key}={own}. "
                    "Resume with the same data and settings, or start a new epoch with set_epoch."
                )
        place = Place(*(whole_number(f"The state's {key}", state.get(key), 0) for key in Place._fields))
        if place.position >= max(1, self._source.rows):
            raise InputError(f"The state is at {place.position}, past the data's {self._source.rows} rows.")
        seed = whole_number("The state's seed", state.get("seed"), None)
        if self._shuffle:
            self._window_rows = whole_number("The state's window_rows", state.get("window_rows"))
        if self._shuffle or self._interleave:
            self._stretches = power_of_two("The state's stretches", state.get("stretches"), MOST_STRETCHES)
        self.stop()
        self._seed, self._progress = seed, Progress(place)
        if place.position:
            self._warn_if_empty(replace(self._schedule, start=place.position))

    def _run(self, progress: Progress) -> Generator[Any, None, None]:
        for _ in range(self._epochs):
            epoch, position = progress.place
            schedule = replace(self._schedule, start=position)
            left = schedule.steps
            with closing(self._batches(epoch, schedule)) as batches:
                for batch in batches:
                    left -= 1
                    position += schedule.batch_size
                    progress.advance(Place(epoch, position) if left else Place(epoch + 1, 0))
                    yield batch
            progress.place = Place(epoch + 1, 0)
        progress.finished = True

    def _batches(self, epoch: int, schedule: Schedule) -> Generator[Any, None, None]:
        if not schedule.steps:
            return
        columns = self._columns()
        keys = [key for column in columns for key in column.keys]
        target_keys = [
            key for name in self._targets for column in columns if column.name == name for key in column.keys
        ]
        stream = Stream(
            self._source,
            columns,
            self._order(),
            schedule,
            epoch,
            self.global_rank,
            budget.affordable_threads(self._memory, self._threads),
            self._memory,
        )
        with closing(stream.batches()) as arrays:
            for values in converter(self._framework, self._device)(arrays, keys):
                inputs = dict(zip(keys, values, strict=False))
                for transform in self._transforms:
                    inputs = transform(inputs)
                try:
                    target = {key: inputs.pop(key) for key in target_keys}
                except (KeyError, AttributeError) as error:
                    raise InputError(
                        f"Transforms must return a dict that still has the targets {target_keys}."
                    ) from error
                batch = inputs, target[target_keys[0]] if len(target) == 1 else target or None
                for function in self._maps:
                    batch = function(*batch) if isinstance(batch, tuple) else function(batch)
                yield batch

    def _columns(self) -> list[Column]:
        if self._measured is None:
            self._measured = measure(self._declared, self._source.head)
        return self._measured

    def _order(self) -> BlockOrder:
        window_rows = self._window_rows or budget.window_rows(self._memory, self._columns())
        return BlockOrder(
            self._source.rows, window_rows, self._seed, self._shuffle, self._stretches, self._interleave
        )

    def _report(self) -> dict[str, Any]:
        settings = {
            "the global batch size": self.global_batch_size,
            "drop_last": self._schedule.drop_last,
            "shuffle": self._shuffle,
            "interleave": self._interleave,
        }
        if self._shuffle or self._interleave:
            settings["stretches"] = self._stretches
        if self._shuffle:
            settings["seed"] = self._seed
            settings["window_rows, which by default follows memory and columns"] = self._order().window_size
        source = self._source
        data = {"fingerprint": source.fingerprint, "rows": source.rows, "data": source.description}
        return {"rank": self.global_rank, "settings": settings, **data}

    def _warn_if_empty(self, schedule: Schedule) -> None:
        rows = schedule.count - schedule.start
        has = f"{self._source.description} has {rows} rows" + " left in this epoch" * bool(schedule.start)
        if not schedule.steps:
            cause = f", fewer than the global batch of {schedule.batch_size} that drop_last asks for" * bool(
                rows
            )
            warnings.warn(f"{has}{cause}, so there are no batches.", stacklevel=3)
        elif rows < schedule.ranks:
            warnings.warn(
                f"{has}, fewer than the {schedule.ranks} ranks, so some get an empty batch.", stacklevel=3
            )
