"""The life of a rank that was forked to run a function."""

import atexit
import faulthandler
import io
import json
import logging
import os
import pickle
import sys
import threading
import traceback
from contextlib import suppress
from pathlib import Path
from types import CodeType
from typing import Any, NoReturn

import cloudpickle

from instep._base.errors import InputError
from instep._base.spelling import as_flags, uses_flags
from instep._ranks.watchdog.client import exit_now, file_error, offer_stacks
from instep._ranks.world import current
from instep._ranks.world.progress_log import PROGRESS_LOGGER

# Log records share the pipe with what the rank prints, which keeps the two in order.
RECORD_MARK = b"\x1einstep-record "
RESULT_STREAM = 3


class _ToLauncher(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._pipe = os.fdopen(os.dup(2), "wb")

    def emit(self, record: logging.LogRecord) -> None:
        fields = {"name": record.name, "levelno": record.levelno, "levelname": record.levelname}
        fields |= {"msg": self.format(record), "progress": getattr(record, "progress", None)}
        with suppress(OSError):
            self._pipe.write(RECORD_MARK + json.dumps(fields).encode() + b"\n")
            self._pipe.flush()


class _Pickler(cloudpickle.Pickler):
    """cloudpickle drops the file name from code that it sends by value, and failure messages need it."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):
            return _rebuild_code, (*self.dispatch_table[CodeType](value), value.co_filename)
        return super().reducer_override(value)


def _rebuild_code(build: Any, fields: tuple[Any, ...], file: str) -> CodeType:
    return build(*fields).replace(co_filename=file)


def pack(function: Any, args: tuple[Any, ...]) -> bytes:
    job = io.BytesIO()
    _Pickler(job).dump((function, args, uses_flags()))
    return job.getvalue()


def run_function(job: bytes, page: Path, rank: int, result_pipe: int) -> NoReturn:
    code = 1
    try:
        faulthandler.enable(offer_stacks(page, rank))
        logger = logging.getLogger("instep")
        logger.handlers, logger.propagate = [_ToLauncher()], False
        logger.setLevel(logging.INFO)
        logging.getLogger(PROGRESS_LOGGER).setLevel(logging.DEBUG if rank == 0 else logging.INFO)
        if "numpy.random" in sys.modules:  # Or every rank would draw what the preloaded module was about to.
            sys.modules["numpy.random"].seed()
        if "torch" in sys.modules:
            sys.modules["torch"].default_generator.seed()
        with os.fdopen(result_pipe, "wb") as pipe:
            pipe.write(_call(job))
        for thread in threading.enumerate():
            if not thread.daemon and thread is not threading.current_thread() and not _is_pool(thread):
                thread.join()
        atexit._run_exitfuncs()
        code = 0
    except SystemExit as stop:
        code = stop.code if isinstance(stop.code, int) else int(stop.code is not None)
        if isinstance(stop.code, str):
            os.write(2, f"{stop.code}\n".encode())
    except BaseException as error:
        if not isinstance(error, KeyboardInterrupt):
            traceback.print_exception(error)
        if world := current():
            with suppress(Exception):
                world.finish_trace()
        file_error(page, rank, error)
        code = 130 if isinstance(error, KeyboardInterrupt) else 1
    finally:
        exit_now(code)


def _is_pool(thread: threading.Thread) -> bool:
    """An executor's idle workers never end by themselves."""
    target: Any = getattr(thread, "_target", thread)
    return getattr(target, "__module__", "").startswith("concurrent.futures")


def _call(job: bytes) -> bytes:
    function, args, flags = pickle.loads(job)
    with as_flags(flags):
        result = function(*args)
    try:
        return cloudpickle.dumps(result)
    except Exception as error:
        raise InputError(f"The function's result cannot be sent back: {error}. Return plain data.") from error
