"""A thread pool that a generator may hold across `yield`."""

import gc
from concurrent.futures import ThreadPoolExecutor


class GeneratorPool(ThreadPoolExecutor):
    """Leaving `with` cancels what has not begun and waits for the threads, unless that could deadlock.

    The garbage collector closes an abandoned generator on any thread and at any point, even one that holds a
    lock which `shutdown` needs. Then the threads are left to end by themselves, as a dropped pool's do.
    """

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if kind is not GeneratorExit or not _collector_is_running():
            self.shutdown(cancel_futures=True)


def _collector_is_running() -> bool:
    # CPython starts no collection while one runs, on any thread.
    # A hook in gc.callbacks would tell too, but it swallows Ctrl-C.
    before = gc.get_stats()
    gc.collect(0)
    return gc.get_stats() == before
