"""Convert large data once, into files that every process of a host maps."""

import hashlib
import logging
import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from instep._base.errors import InputError
from instep._base.host.machine import cache_root, forget_unused, usable_memory
from instep._base.spelling import setting
from instep._data.dataset import FORMAT, Dataset
from instep._data.options import ReadOptions
from instep._data.sources.files import Source
from instep._data.storing.store import BelongsOnDisk, Store

logger = logging.getLogger(__name__)

_ALWAYS_ABOVE = 2 << 30
_DENSE = (".csv", ".tsv", ".txt", ".npy", ".mat", "")  # about as large in memory as on disk, or less


def cache_folder() -> Path:
    return cache_root() / "series"


def converted(sources: list[Source], options: ReadOptions, convert: Callable[[Store], Dataset]) -> Dataset:
    """In memory, or on disk if the data is large. Data that is in no file has no `sources`."""
    if options.cache == "never":
        return convert(Store())
    most = max(1 << 24, min(_ALWAYS_ABOVE, usable_memory() // 16))
    in_files = bool(sources) and all(source.files() for source in sources)
    size = sum(s.stored_bytes() * (1 if s.path.suffix.lower() in _DENSE else 6) for s in sources)
    if not in_files or (options.cache != "always" and size <= most):
        with suppress(BelongsOnDisk):
            return convert(Store(most=most))
    if in_files:
        return cached(sources, options, convert)
    # Nothing would tell when this data has changed, so its files last only as long as they are mapped.
    try:
        cache_folder().mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=cache_folder()) as scratch:
            return convert(Store(Path(scratch)))
    except OSError as error:
        raise unwritable(cache_folder(), error) from error


def cached(sources: list[Source], options: ReadOptions, convert: Callable[[Store], Dataset]) -> Dataset:
    """The stored conversion of these files, made now if there is none or they have changed since."""
    from importlib import metadata

    from filelock import FileLock

    named = sorted({(source.folder or source.path).resolve() for source in sources})
    files = [file for source in sources for file in source.files()]
    files += [Path(options.graph)] if options.graph else []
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
            shutil.rmtree(entry, ignore_errors=True)  # its old version
            forget_unused(entry)
            _build(version, convert)
            return Dataset.open(version)
    except OSError as error:
        raise unwritable(entry, error) from error


def unwritable(folder: Path, error: OSError) -> InputError:
    return InputError(
        f"The cache {folder} cannot be written: {error.strerror}. "
        f"Set INSTEP_CACHE to a folder with room, or pass {setting('cache', 'never')}."
    )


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


def _stat(path: Path) -> tuple[int, ...]:
    try:
        stat = path.stat()
    except OSError:
        return (0,)  # its reader will say what is wrong
    return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def _digest(facts: object) -> str:
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:24]
