"""A folder of checkpoints: each is one safetensors file, written whole or not at all, with a checksum."""

import fnmatch
import json
import logging
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Protocol

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray
from safetensors import SafetensorError

from instep._base.errors import InputError, InstepError
from instep._base.files import check_format, replacing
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


def decode(content: bytes, place: "Path | Backend") -> tuple[Progress, Arrays]:
    """Raises `Damaged` unless the content is as it was written."""
    try:
        arrays = safetensors.numpy.load(content)
    except (SafetensorError, KeyError, ValueError) as error:
        raise Damaged("it is cut short, or its header is broken") from error
    if arrays.pop(_CHECKSUM, np.array(-1)).tolist() != _checksum(arrays):
        raise Damaged("its checksum does not match")
    document = json.loads(arrays.pop(_PROGRESS).tobytes())
    check_format(Path(str(place)), document.pop("format"), FORMAT)
    return Progress(**document), arrays


class Damaged(Exception):
    pass


class Backend(Protocol):
    """One folder's files, by name. Its `str` is where it is, and a failure is an `OSError`."""

    def names(self) -> list[str]:
        """Empty, if the folder does not exist."""

    def read(self, name: str) -> bytes: ...

    def write(self, name: str, pieces: Iterable[memoryview]) -> None:
        """Whole or not at all. What a killed writer leaves is named `.*.partial.NAME`."""

    def delete(self, name: str) -> None: ...


class _LocalFolder:
    def __init__(self, path: Path) -> None:
        self._path = path

    def names(self) -> list[str]:
        try:
            return [path.name for path in self._path.iterdir()]
        except (FileNotFoundError, NotADirectoryError):
            return []

    def read(self, name: str) -> bytes:
        return (self._path / name).read_bytes()

    def write(self, name: str, pieces: Iterable[memoryview]) -> None:
        self._path.mkdir(parents=True, exist_ok=True)
        with replacing(self._path / name) as scratch, scratch.open("wb") as file:
            file.writelines(pieces)

    def delete(self, name: str) -> None:
        (self._path / name).unlink(missing_ok=True)


class Checkpoints:
    """Keeps the two newest, so that a damaged one has one before it."""

    def __init__(self, folder: Path | Backend) -> None:
        self.folder = folder
        self._files: Backend = _LocalFolder(folder) if isinstance(folder, Path) else folder
        self._last_good: str | None = None

    def save(self, step: int, content: bytes, beat: Callable[[], None] = lambda: None) -> None:
        name = _name(step)
        try:
            self._files.write(name, _pieces(content, beat))
        except OSError as error:
            kept = f"{self._last_good} is whole" if self._last_good else "There is no earlier one"
            raise InstepError(
                f"the checkpoint {self.folder}/{name} cannot be written: {_cause(error)}. {kept}. "
                "Make room, and resume the run."
            ) from error
        self._last_good = f"{self.folder}/{name}"
        try:
            names = self._files.names()
            earlier = [other for other in _newest_first(names) if other <= name]
            for stale in [*earlier[_KEPT:], *fnmatch.filter(names, ".*.partial.step-*")]:
                self._files.delete(stale)
        except OSError as error:  # The new one is safe, so training goes on.
            logger.warning("Old checkpoints in %s cannot be removed: %s.", self.folder, _cause(error))

    def drop_after(self, step: int) -> None:
        try:
            for name in _newest_first(self._files.names()):
                if name > _name(step):
                    self._files.delete(name)
        except OSError as error:
            logger.warning("Checkpoints in %s cannot be removed: %s.", self.folder, _cause(error))

    def latest(self) -> bytes | None:
        """The newest whole checkpoint, or None if none was ever written."""
        try:
            names = _newest_first(self._files.names())
        except OSError as error:
            raise self._unreadable(error) from error
        unread = None
        for name in names:
            place = f"{self.folder}/{name}"
            try:
                content = self._files.read(name)
                decode(content, Path(place))
            except Damaged as error:
                finding = f"is damaged: {error}"
            except OSError as error:
                finding, unread = f"cannot be read: {_cause(error)}", error
            else:
                self._last_good = place
                return content
            logger.warning("%s %s. Falling back to the checkpoint before it.", place, finding)
        if unread:  # It may be whole, so deleting it would be bad advice.
            raise self._unreadable(unread) from unread
        if names:
            raise InputError(
                f"every checkpoint in {self.folder} is damaged. Restore one from a backup, "
                "or delete them to train again from the start."
            )
        return None

    def _unreadable(self, error: OSError) -> InputError:
        return InputError(
            f"the checkpoints in {self.folder} cannot be read: {_cause(error)}. "
            "Check the storage and its permissions."
        )


def _name(step: int) -> str:
    return f"step-{step:09d}.safetensors"


def _newest_first(names: list[str]) -> list[str]:
    """A copy that the user keeps here under another name is neither read nor deleted."""
    return sorted(fnmatch.filter(names, f"step-{'[0-9]' * 9}.safetensors"), reverse=True)


def _pieces(content: bytes, beat: Callable[[], None]) -> Iterator[memoryview]:
    for start in range(0, len(content), _WRITE_BYTES):
        yield memoryview(content)[start : start + _WRITE_BYTES]
        beat()


def _cause(error: OSError) -> str:
    return (error.strerror or str(error)).rstrip(".")


def _checksum(arrays: Arrays) -> int:
    total = 0
    for name, array in sorted(arrays.items()):
        total = zlib.crc32(f"{name} {array.dtype} {array.shape}".encode(), total)
        total = zlib.crc32(array.reshape(-1).view(np.uint8).data, total)
    return total
