"""A folder of checkpoints: each is one safetensors file, written whole or not at all, with a checksum."""

import json
import logging
import zlib
from collections.abc import Callable, Mapping
from dataclasses import asdict
from pathlib import Path

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray
from safetensors import SafetensorError

from instep._errors import InputError, InstepError
from instep._files import check_format, replacing
from instep._training.progress import Progress

logger = logging.getLogger(__name__)

FORMAT = 1
_KEPT = 2
_WRITE_BYTES = 1 << 24
# Entries beside the learner's tensors. They are tensors too, so that one checksum covers everything.
_PROGRESS, _CHECKSUM = "instep.progress", "instep.crc32"

Arrays = Mapping[str, NDArray[np.generic]]


def encode(progress: Progress, state: Arrays) -> bytes:
    document = json.dumps({"format": FORMAT, **asdict(progress)}).encode()
    arrays = {name: np.asarray(array, order="C") for name, array in state.items()}
    arrays[_PROGRESS] = np.frombuffer(document, np.uint8)
    return safetensors.numpy.save({**arrays, _CHECKSUM: np.array(_checksum(arrays), np.int64)})


def decode(content: bytes, path: Path) -> tuple[Progress, Arrays]:
    """Raises `Damaged` unless the content is as it was written."""
    try:
        arrays = safetensors.numpy.load(content)
    except (SafetensorError, KeyError, ValueError) as error:
        raise Damaged("it is cut short, or its header is broken") from error
    if arrays.pop(_CHECKSUM, np.array(-1)).tolist() != _checksum(arrays):
        raise Damaged("its checksum does not match")
    document = json.loads(arrays.pop(_PROGRESS).tobytes())
    check_format(path, document.pop("format"), FORMAT)
    return Progress(**document), arrays


class Damaged(Exception):
    pass


class Checkpoints:
    """Keeps the two newest, so that a damaged one has one before it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._last_good: Path | None = None

    def save(self, step: int, content: bytes, beat: Callable[[], None] = lambda: None) -> None:
        path = self.folder / f"step-{step:09d}.safetensors"
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with replacing(path) as scratch, scratch.open("wb") as file:
                for start in range(0, len(content), _WRITE_BYTES):
                    file.write(memoryview(content)[start : start + _WRITE_BYTES])
                    beat()
        except OSError as error:
            kept = f"{self._last_good} is whole" if self._last_good else "There is no earlier one"
            raise InstepError(
                f"the checkpoint {path} cannot be written: {error.strerror}. {kept}. "
                "Make room, and run again with --resume."
            ) from error
        self._last_good = path
        earlier = [other for other in self._newest_first() if other <= path]
        for stale in [*earlier[_KEPT:], *self.folder.glob(".*.partial.step-*")]:
            stale.unlink(missing_ok=True)

    def latest(self) -> bytes | None:
        """The newest whole checkpoint, or None if none was ever written."""
        paths = self._newest_first()
        for path in paths:
            try:
                content = path.read_bytes()
                decode(content, path)
            except (Damaged, OSError) as error:
                logger.warning("%s is damaged: %s. Falling back to the checkpoint before it.", path, error)
                continue
            self._last_good = path
            return content
        if paths:
            raise InputError(
                f"every checkpoint in {self.folder} is damaged. Restore one from a backup, "
                "or delete them to train again from the start."
            )
        return None

    def _newest_first(self) -> list[Path]:
        return sorted(self.folder.glob("step-*.safetensors"), reverse=True)


def _checksum(arrays: Arrays) -> int:
    total = 0
    for name, array in sorted(arrays.items()):
        total = zlib.crc32(f"{name} {array.dtype} {array.shape}".encode(), total)
        total = zlib.crc32(array.reshape(-1).view(np.uint8).data, total)
    return total
