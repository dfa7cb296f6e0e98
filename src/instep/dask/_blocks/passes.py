"""Passes over blocks: a task for each block, then a tree of small merges whose shape is fixed.

The order of every sum is thus set by the blocks alone, never by which worker ran what, or when.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import dask
import distributed
from dask.delayed import Delayed

from instep._base.errors import InputError


def per_block(function: Callable[..., Any], *arguments: Iterable[Any], **shared: Any) -> list[Delayed]:
    """One lazy call of `function` for each block, which takes its own item of each of `arguments`."""
    task = dask.delayed(partial(function, **shared), name=function.__name__.lstrip("_"), pure=False)
    return [task(*items) for items in zip(*arguments, strict=True)]


class Passes:
    """Runs passes on the given client, else on the current one, else on Dask's local scheduler.

    Data that is already in this process (`lazy=False`) is worked on here.
    """

    def __init__(self, client: Any, lazy: bool) -> None:
        self._client = find_client(client) if lazy else None
        self._scheduler = self._client if lazy else "threads"
        self._held: list[list[Any]] = []

    def __enter__(self) -> "Passes":
        return self

    def __exit__(self, *_: object) -> None:
        # Not left to the garbage collector: a traceback keeps futures alive, and a notebook keeps that.
        for future in distributed.futures_of(self._held) if self._client else ():
            future.release()

    def hold(self, blocks: Sequence[Any]) -> list[Any]:
        """Keep blocks on the workers until the list is cleared or the passes end.

        Dask knows how each was made, and makes it again if its worker dies.
        """
        if self._client is None:
            held = list(dask.persist(*blocks, scheduler=self._scheduler, optimize_graph=False))
        else:
            held = self._client.persist(list(blocks), optimize_graph=False)
        self._held.append(held)
        return held

    def gather(self, parts: list[Delayed]) -> Sequence[Any]:
        return dask.compute(*parts, scheduler=self._scheduler, optimize_graph=False, traverse=False)

    def reduce(self, parts: list[Delayed], merge: Callable[..., Any], fan_in: int = 16) -> Any:
        """No task, and not the client either, receives more than `fan_in` partial results."""
        while len(parts) > fan_in:
            task = dask.delayed(merge, name="merge", pure=False)
            parts = [task(parts[start : start + fan_in]) for start in range(0, len(parts), fan_in)]
        return merge(self.gather(parts))


def find_client(client: Any) -> Any:
    """The given client, else the current one, else None."""
    if client is not None and not isinstance(client, distributed.Client):
        raise InputError(f"client must be a distributed.Client, not {client!r}. Pass Client(address).")
    try:
        return client or distributed.Client.current()
    except ValueError:
        return None
