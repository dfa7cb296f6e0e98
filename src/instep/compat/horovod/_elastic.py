"""State that outlives a lost rank.

The launcher starts the remaining ranks afresh, so a commit also goes to a file, and `run` begins from it.
"""

import copy
import io
import os
import pickle
from collections.abc import Callable, Iterable
from functools import wraps
from pathlib import Path
from typing import IO, Any

import cloudpickle

from instep._base.errors import InputError, RankError
from instep._base.files import replacing
from instep.compat.horovod._basics import local_rank
from instep.compat.horovod._objects import allgather_object, broadcast_object
from instep.compat.horovod._session import session

HorovodInternalError = RankError
_COUNT_BYTES = 8


class HostsUpdatedInterrupt(RuntimeError):
    """For scripts that name it. Hosts never change while a rank runs, so it is not raised."""

    def __init__(self, skip_sync: bool = False) -> None:
        self.skip_sync = skip_sync


class State:
    """A subclass has `save`, which copies live objects into attributes, `restore` and `sync`."""

    def __init__(self, bcast_object: Any = None, get_rank: Any = None) -> None:
        self._bcast_object, self._rank = bcast_object or broadcast_object, get_rank
        self._reset_callbacks: list[Callable[[], None]] = []
        self._commits: _Commits | None = None

    def register_reset_callbacks(self, callbacks: Iterable[Callable[[], None]]) -> None:
        """Each is called when the job goes on after a failure, for example to rescale the learning rate."""
        self._reset_callbacks += callbacks

    def on_reset(self) -> None:
        self.reset()
        for callback in self._reset_callbacks:
            callback()

    def commit(self) -> None:
        """After a failure, the job goes on from here."""
        self.save()
        if self._commits:
            self._commits.write(self)

    def check_host_updates(self) -> None:
        """There are none: the launcher changes the hosts only between attempts."""

    def save(self) -> None:
        raise NotImplementedError

    def restore(self) -> None:
        raise NotImplementedError

    def sync(self) -> None:
        raise NotImplementedError

    def reset(self) -> None:
        """Called after a failure, between `restore` and `sync`."""

    def _live(self) -> dict[str, Any]:
        """The attributes that each process makes for itself. A commit refers to them, and holds the rest."""
        own = ("_rank", "_reset_callbacks", "_commits")
        return {name: value for name, value in vars(self).items() if name in own or _is_live(value)}


class ObjectState(State):
    """Each keyword becomes an attribute, which is saved, restored and synchronized."""

    def __init__(self, bcast_object: Any = None, get_rank: Any = None, **kwargs: Any) -> None:
        super().__init__(bcast_object, get_rank)
        self._saved_state = copy.deepcopy(kwargs)
        vars(self).update(kwargs)

    def save(self) -> None:
        self._saved_state = copy.deepcopy({name: getattr(self, name) for name in self._saved_state})

    def restore(self) -> None:
        vars(self).update(copy.deepcopy(self._saved_state))

    def sync(self) -> None:
        self._saved_state = self._bcast_object(self._saved_state)
        ObjectState.restore(self)


def run(func: Callable[..., Any]) -> Callable[..., Any]:
    """Decorates a function whose first argument is a State. It starts from the job's last commit, if any."""

    @wraps(func)
    def from_last_commit(state: State, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(state, State):
            raise InputError(f"{func.__name__} takes a State first, and was given {type(state).__name__}.")
        number, folder = session().number("elastic run"), os.environ.get("INSTEP_STATE_FOLDER")
        state._commits = _Commits(Path(folder, f"horovod-commit-{number}")) if folder else None
        if state._commits and state._commits.read(state):
            state.restore()
            state.on_reset()
        state.sync()
        state.commit()
        result = func(state, *args, **kwargs)
        state.commit()  # Should a later part of the script fail, this one is not done again.
        return result

    return from_last_commit


class _Commits:
    """A count and a pickle, which only this job reads. Each host writes it, since any host may be lost."""

    def __init__(self, path: Path) -> None:
        self._path, self._count = path, 0

    def write(self, state: State) -> None:
        self._count += 1
        if local_rank():
            return
        live = state._live()
        rest = {name: value for name, value in vars(state).items() if name not in live}
        with replacing(self._path, durable=False) as scratch, scratch.open("wb") as file:
            file.write(self._count.to_bytes(_COUNT_BYTES))
            _Pickler(file, live).dump(rest)

    def read(self, state: State) -> bool:
        """Every rank gets the latest commit that any host has. False if there is none."""
        own = self._path.read_bytes() if not local_rank() and self._path.exists() else b""
        counts = allgather_object(int.from_bytes(own[:_COUNT_BYTES]), "elastic commits")
        self._count = max(counts)
        if self._count:
            latest = broadcast_object(own, counts.index(self._count), "elastic commit")
            vars(state).update(_Unpickler(latest[_COUNT_BYTES:], state).load())
        return bool(self._count)


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: IO[bytes], live: dict[str, Any]) -> None:
        super().__init__(file)
        self._names = {id(value): name for name, value in live.items() if value is not None}

    def persistent_id(self, value: Any) -> str | None:
        return self._names.get(id(value))


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, state: State) -> None:
        super().__init__(io.BytesIO(data))
        self._state = state

    def persistent_load(self, name: str) -> Any:
        return getattr(self._state, name)


def _is_live(value: Any) -> bool:
    """Functions, and either framework's models, optimizers and variables."""
    if isinstance(value, list | tuple):
        return bool(value) and all(map(_is_live, value))
    return callable(value) or any(hasattr(value, mark) for mark in ("state_dict", "variables", "assign_add"))
