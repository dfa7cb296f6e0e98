"""Files on a local or mounted file system."""

import errno
import os
import re
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from instep._base.errors import InputError

# Unfinished files wait outside train/, where DLIO would take them for data.
_UNFINISHED = ".instep-unfinished"
_SCRATCH_NAME = re.compile(r"[0-9a-f]{16}\.partial")
_MOST_UNSYNCED = 2**30  # one fsync of many gigabytes would look like a stall


class _Handle:
    __slots__ = ("_descriptor", "size")

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self.size = os.lseek(descriptor, 0, os.SEEK_END)

    def read_into(self, buffer: memoryview, offset: int, until: int) -> int:
        return os.preadv(self._descriptor, (buffer,), offset)

    def close(self) -> None:
        os.close(self._descriptor)


class LocalStore:
    remote = False
    retries = 0

    def __init__(self, root: Path, *, direct: bool = False) -> None:
        if direct and not hasattr(os, "O_DIRECT"):
            raise InputError("Direct I/O needs Linux. Leave it out.")
        self.root = root
        self.cached = not direct
        # The kernel reads ahead of buffered reads, so they can be small enough to stay in the CPU's cache.
        self.transfer_size = 2**22 if direct else 2**18
        self._flags = os.O_RDONLY | (os.O_DIRECT if direct else 0)
        self._prefix = f"{root}/"

    def locate(self, name: str = "") -> str:
        return str(self.root / name)

    def names(self, folder: str) -> Iterator[str]:
        above = f"{folder}/" if folder else ""
        with suppress(FileNotFoundError), os.scandir(self.root / folder) as entries:
            for entry in entries:
                if entry.is_dir():
                    if not (folder or os.access(entry, os.R_OK)):  # as lost+found, at the top of a mount
                        continue
                    with os.scandir(entry) as inner:
                        yield from (f"{above}{entry.name}/{file.name}" for file in inner if file.is_file())
                elif entry.is_file():
                    yield f"{above}{entry.name}"

    def open(self, name: str) -> _Handle:
        try:
            return _Handle(os.open(self._prefix + name, self._flags))
        except OSError as error:
            if error.errno == errno.EINVAL and not self.cached:
                raise OSError(error.errno, "its file system has no direct I/O; try --evict") from error
            raise

    def size(self, name: str) -> int:
        return (self.root / name).stat().st_size

    def make_folders(self, folders: Iterable[str]) -> None:
        for folder in folders:
            (self.root / folder).mkdir(parents=True, exist_ok=True)

    @contextmanager
    def create(self, name: str) -> Iterator[IO[bytes]]:
        scratch = self.root / _UNFINISHED / f"{secrets.token_hex(8)}.partial"
        if not scratch.parent.is_dir():
            scratch.parent.mkdir(exist_ok=True)
        try:
            with scratch.open("x+b") as file:
                yield file
            _publish(scratch, self.root / name)
        finally:
            scratch.unlink(missing_ok=True)

    def write(self, name: str, chunks: Iterable[memoryview]) -> None:
        with (self.root / name).open("xb") as file:
            synced = 0
            for chunk in chunks:
                file.write(chunk)
                if file.tell() - synced >= _MOST_UNSYNCED:
                    os.fsync(file.fileno())
                    synced = file.tell()
            file.flush()
            os.fsync(file.fileno())

    def remove(self, name: str) -> None:
        (self.root / name).unlink(missing_ok=True)

    def remove_folder(self, folder: str) -> None:
        with suppress(OSError):
            (self.root / folder).rmdir()

    def discard_unfinished(self, folder: str, names: str = ".*") -> None:
        for name in list(self.names(_UNFINISHED)):
            if _SCRATCH_NAME.fullmatch(name.partition("/")[2]):
                self.remove(name)
        self.remove_folder(_UNFINISHED)

    def evict(self, name: str) -> None:
        if not hasattr(os, "posix_fadvise"):
            return
        descriptor = os.open(self._prefix + name, os.O_RDONLY)
        try:
            with suppress(OSError):  # read-only mounts refuse, and have nothing to write
                os.fdatasync(descriptor)  # dirty pages cannot be dropped
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        finally:
            os.close(descriptor)

    def free_bytes(self) -> int | None:
        usage = shutil.disk_usage(next(path for path in (self.root, *self.root.parents) if path.exists()))
        return usage.free if usage.total else None  # some FUSE mounts report no size


def _publish(scratch: Path, path: Path) -> None:
    """Give the file its name. Unlike a rename, a link fails when the name is taken."""
    try:
        os.link(scratch, path)
    except OSError as error:
        if error.errno not in (errno.EPERM, errno.ENOTSUP, errno.ENOSYS, errno.EXDEV):
            raise
        if os.path.lexists(path):
            raise FileExistsError(errno.EEXIST, "File exists") from error
        shutil.move(scratch, path)
