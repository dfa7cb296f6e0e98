"""A run's folder, held by one job at a time and never taken from an earlier run."""

import errno
import fcntl
import itertools
import logging
import os
import re
import shutil
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import IO, Any

from instep._base.errors import InputError
from instep._base.files import read_json
from instep._forecast import layout
from instep._forecast.settings import Settings

logger = logging.getLogger(__name__)

_LOCK = ".lock"
_RESULTS = (layout.RESULT, layout.REPORT, layout.WEIGHTS, layout.INTERVALS, layout.FORECASTS, layout.TRACE)


def earlier_result(settings: Settings) -> dict[str, Any] | None:
    """The result.json that `--resume` continues from, if any. Refuses a used folder without `--resume`."""
    if settings.out is None:
        return None
    folder = Path(settings.out)
    if folder.exists() and not folder.is_dir():
        raise InputError(f"--out {folder} is a file. Give a new folder.")
    held = [name for name in (*_RESULTS, layout.CHECKPOINTS) if (folder / name).exists()]
    if not held:
        return None
    if not settings.resume:
        raise InputError(
            f"{folder} already holds a run ({held[0]}). Choose another --out, or continue it with --resume."
        )
    if layout.RESULT not in held:
        raise InputError(
            f"{folder} has no {layout.RESULT}, so its settings are unknown. Choose another --out."
        )
    result = read_json(folder / layout.RESULT, newest_format=layout.FORMAT)
    if not isinstance(result.get("config"), dict) or not isinstance(result.get("data"), dict):
        raise InputError(f"{folder / layout.RESULT} is not a training run's. Choose another --out.")
    return result


@contextmanager
def claimed(settings: Settings, earlier: dict[str, Any] | None) -> Iterator[Path]:
    """Make the folder and lock it. The system drops the lock however the process ends."""
    try:
        folder = _new_folder(settings) if settings.out is None else Path(settings.out)
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / _LOCK).open("a+")
    except OSError as error:
        place = settings.out or settings.runs_folder
        raise InputError(f"{place} cannot be written: {error.strerror}. Choose another --out.") from error
    with lock:
        _lock(lock, folder)
        try:
            if earlier_result(settings) != earlier:
                raise InputError(f"another job wrote to {folder} while this one read its data. Run it again.")
            shutil.rmtree(folder / layout.SCRATCH, ignore_errors=True)
            yield folder
        finally:
            shutil.rmtree(folder / layout.SCRATCH, ignore_errors=True)
            (folder / _LOCK).unlink(missing_ok=True)


def _new_folder(settings: Settings) -> Path:
    name = f"{datetime.now():%Y%m%d-%H%M%S}-{re.sub(r'[^A-Za-z0-9_-]+', '-', settings.model)[-40:]}"
    for number in itertools.count(1):
        folder = Path(settings.runs_folder, name if number == 1 else f"{name}-{number}")
        with suppress(FileExistsError):
            folder.mkdir(parents=True)
            break
    return folder


def _lock(lock: IO[str], folder: Path) -> None:
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        # A job that ended just now has unlinked the file that this one opened.
        taken = not os.fstat(lock.fileno()).st_nlink
    except OSError as error:
        taken = error.errno in (errno.EAGAIN, errno.EACCES)
        if not taken:
            logger.warning("%s cannot be locked (%s). Run only one job in it.", folder, error.strerror)
    if taken:
        lock.seek(0)
        holder = lock.read(200).strip() or "just started"
        raise InputError(
            f"another job ({holder}) is writing to {folder}. Wait for it, or choose another --out."
        )
    lock.truncate(0)
    lock.write(f"pid {os.getpid()} on {socket.gethostname()}\n")
    lock.flush()
