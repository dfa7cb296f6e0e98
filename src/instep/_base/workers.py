"""Threads that each take whole pieces of work, for arrays too small for one operation to be shared."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

Piece = TypeVar("Piece")
Done = TypeVar("Done")

_MOST = 8  # Beyond this they only queue for the interpreter's lock.


class _OfThisThread(threading.local):
    pool: ThreadPoolExecutor | None = None
    count = 0


_own = _OfThisThread()


@contextmanager
def workers(count: int) -> Iterator[None]:
    """Inside, this thread's `mapped` has so many threads."""
    _own.count = min(count, _MOST) if count > 1 else 0
    _own.pool = pool = ThreadPoolExecutor(_own.count, "instep-worker") if _own.count else None
    try:
        yield
    finally:
        _own.pool, _own.count = None, 0
        if pool:
            pool.shutdown(cancel_futures=True)


def worker_count() -> int:
    return _own.count


def mapped(work: Callable[[Piece], Done], pieces: Iterable[Piece]) -> Iterator[Done]:
    """`map`, with any workers a few pieces ahead. It keeps the order, so no sum depends on the threads."""
    pool, ahead = _own.pool, _own.count
    if pool is None:
        yield from map(work, pieces)
        return
    begun = deque[Future[Done]]()
    for piece in pieces:
        begun.append(pool.submit(work, piece))
        if len(begun) > ahead:
            yield begun.popleft().result()
    while begun:
        yield begun.popleft().result()
