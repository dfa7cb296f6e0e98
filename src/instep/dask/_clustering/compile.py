"""Compile a kernel once for all the workers that share a file system."""

import hashlib
import logging
from collections.abc import Callable
from pathlib import Path
from types import FunctionType
from typing import Any

import numba
from filelock import FileLock

log = logging.getLogger(__name__)


def compile_kernel(function: Callable[..., Any], signature: Any) -> Any:
    """Numba's cache has no lock: two writers can file one signature's code under another's name.

    Under this lock one worker compiles, and the rest load its result.
    """
    try:
        kernel = numba.njit(nogil=True, cache=True)(_named_after_sources(function))
        with FileLock(Path(kernel.stats.cache_path) / "compile.lock", timeout=120):
            kernel.compile(signature)
    except Exception as error:  # no writable folder, a full disk, no locks, a damaged cache file
        log.info("Compiling %s without a cache: %r", function.__name__, error)
        kernel = numba.njit(nogil=True)(function)
        kernel.compile(signature)
    kernel.disable_compile()
    return kernel


def _named_after_sources(function: Callable[..., Any]) -> Callable[..., Any]:
    """A copy whose name, and so whose cache file, changes with any source file in its folder.

    Numba watches only the function's own file, and would run old code for what that imports.
    """
    digest = hashlib.sha256()
    for path in sorted(Path(function.__code__.co_filename).parent.glob("*.py")):
        digest.update(path.read_bytes())
    copy = FunctionType(
        function.__code__, function.__globals__, None, function.__defaults__, function.__closure__
    )
    copy.__qualname__ = f"{function.__qualname__}_{digest.hexdigest()[:12]}"
    return copy
