"""Start TensorFlow and Keras quietly, and within this process's thread budget."""

import logging
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from instep._base.errors import InputError
from instep._base.extras import require

logger = logging.getLogger(__name__)


def load(threads: int | None = None, purpose: str = "The framework tensorflow") -> tuple[Any, Any]:
    """The modules `tensorflow` and `keras`. By default they get as many threads as torch has."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    if "keras" not in sys.modules:
        os.environ["KERAS_BACKEND"] = "tensorflow"
    with nullcontext() if "tensorflow" in sys.modules else _stderr_to_log():
        tf = require("tensorflow", extra="tensorflow", purpose=purpose)
    keras = require("keras", extra="tensorflow", purpose=purpose)
    if keras.backend.backend() != "tensorflow":
        raise InputError(
            f"{purpose} needs Keras on TensorFlow, but it was imported on {keras.backend.backend()}. "
            "Set KERAS_BACKEND=tensorflow."
        )
    threads = threads or torch.get_num_threads()
    try:
        tf.config.threading.set_intra_op_parallelism_threads(threads)
        tf.config.threading.set_inter_op_parallelism_threads(1)
    except RuntimeError:
        logger.warning("TensorFlow has already started its threads, so it is not held to %d.", threads)
    return tf, keras


@contextmanager
def _stderr_to_log() -> Iterator[None]:
    """On Intel's CPUs, TensorFlow announces oneDNN before it reads its own log level."""
    with tempfile.TemporaryFile() as said:
        original = os.dup(2)
        os.dup2(said.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(original, 2)
            os.close(original)
            said.seek(0)
            logger.debug("TensorFlow's import wrote: %s", said.read().decode(errors="replace"))
