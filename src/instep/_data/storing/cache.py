"""Convert large data once, into files that every process of a host maps."""

import hashlib
import logging
import os
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from importlib import metadata
from pathlib import Path

from instep._base.errors import InputError
from instep._base.machine import usable_memory
from instep._data.dataset import FORMAT, Dataset
from instep._data.options import ReadOptions
from instep._data.sources import Source
from instep._data.storing.store import Store

logger = logging.getLogger(__name__)

_ALWAYS_ABOVE = 2 << 30
_KEPT_SECONDS = 30 * 86400
_DENSE = (".csv", ".tsv", ".txt", ".npy", ".mat", "")  # about as large in memory as on disk, or less


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "instep"
    return Path(os.environ.get("INSTEP_CACHE") or default) / "series"


def wants_cache(sources: list[Source], options: ReadOptions) -> bool:
    if options.cache == "never" or any(source.piped is not None for source in sources):
        return False
    size = sum(_stat(s.path)[0] * (1 if s.path.suffix.lower() in _DENSE else 6) for s in sources)
    return options.cache == "always" or (size > 1 << 24 and size > min(_ALWAYS_ABOVE, usable_memory() // 16))


def cached(sources: list[Source], options: ReadOptions, convert: Callable[[Store], Dataset]) -> Dataset:
    """The stored conversion of these files, made now if there is none or they have changed since."""
    from filelock import FileLock

    named = sorted({(source.folder or source.path).resolve() for source in sources})
    files = [source.path for source in sources] + ([Path(options.graph)] if options.graph else [])
    keys = sorted({key for source in sources for key in source.partition})
    entry = cache_folder() / _digest([named, keys, replace(options, cache=None)])
    # The change time catches an edit that keeps the size and puts the modification time back.
    version = entry / _digest(
        [FORMAT, metadata.version("instep"), [(file.resolve(), _stat(file)) for file in files]]
    )
    try:
        entry.mkdir(parents=True, exist_ok=True)
        with FileLock(entry.with_suffix(".lock")):
            with suppress(InputError):
                dataset = Dataset.open(version)
                entry.touch()
                return dataset
            logger.info("Converting %s into %s, once.", named[0], entry)
            _clear(entry)
            _build(version, convert)
            return Dataset.open(version)
    except OSError as error:
        raise InputError(
            f"The cache {entry} cannot be written: {error.strerror}. "
            "Set INSTEP_CACHE to a folder with room, or pass --cache never."
        ) from error


def _build(version: Path, convert: Callable[[Store], Dataset]) -> None:
    scratch = version.with_suffix(".partial")
    scratch.mkdir(parents=True)
    try:
        convert(Store(scratch)).save(scratch / "whole")
        for path in (scratch / "whole").iterdir():
            with path.open("rb") as file:
                os.fsync(file.fileno())
        (scratch / "whole").rename(version)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _clear(entry: Path) -> None:
    """Delete this entry's old version, and entries long unused. A job that has them mapped keeps its data."""
    for other in entry.parent.glob("[0-9a-f]" * len(entry.name)):
        with suppress(OSError):
            if other == entry or time.time() - other.stat().st_mtime > _KEPT_SECONDS:
                shutil.rmtree(other)


def _stat(path: Path) -> tuple[int, ...]:
    try:
        stat = path.stat()
    except OSError:
        return (0,)  # its reader will say what is wrong
    return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def _digest(facts: object) -> str:
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:24]
