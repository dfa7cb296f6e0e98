"""Compile a kernel once for all the workers that share a file system."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from filelock import FileLock

log = logging.getLogger(__name__)


def compile_kernel(function: Callable[..., Any], signature: Any) -> Any:
    """Numba's cache has no lock: two writers can file one signature's code under another's name.

    Under this lock one worker compiles, and the rest load its result.
    """
    try:
        kernel = numba.njit(nogil=True, cache=True)(function)
        with FileLock(Path(kernel.stats.cache_path) / "compile.lock", timeout=120):
            kernel.compile(signature)
    except Exception as error:  # no writable folder, a full disk, no locks, a damaged cache file
        log.info("Compiling %s without a cache: %r", function.__name__, error)
        kernel = numba.njit(nogil=True)(function)
        kernel.compile(signature)
    kernel.disable_compile()
    return kernel
