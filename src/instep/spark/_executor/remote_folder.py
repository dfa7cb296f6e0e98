"""A folder on one of pyarrow's file systems, as a backend for `Checkpoints`."""

import secrets
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from typing import Any

from pyarrow import fs

from instep._base.errors import InputError

# There an upload appears only once it is finished, and a move is a second copy.
_OBJECT_STORES = ("s3", "gcs")


class RemoteFolder:
    def __init__(self, url: str) -> None:
        self._url = url

    def __str__(self) -> str:
        return self._url

    def names(self) -> list[str]:
        files, folder = self._opened
        return [file.base_name for file in files.get_file_info(fs.FileSelector(folder, allow_not_found=True))]

    def read(self, name: str) -> bytes:
        files, folder = self._opened
        with files.open_input_stream(f"{folder}/{name}") as stream:
            return stream.read()

    def write(self, name: str, pieces: Iterable[memoryview]) -> None:
        files, folder = self._opened
        files.create_dir(folder)
        first = name if files.type_name in _OBJECT_STORES else f".{secrets.token_hex(4)}.partial.{name}"
        stream = files.open_output_stream(f"{folder}/{first}")
        try:
            with stream:
                for piece in pieces:
                    stream.write(piece)
            if first != name:
                if name in self.names():  # HDFS does not move a file onto another.
                    self.delete(name)
                files.move(f"{folder}/{first}", f"{folder}/{name}")
        except BaseException:
            with suppress(OSError):
                self.delete(first)
            raise

    def delete(self, name: str) -> None:
        files, folder = self._opened
        with suppress(FileNotFoundError):
            files.delete_file(f"{folder}/{name}")

    @cached_property
    def _opened(self) -> tuple[Any, str]:
        try:
            return fs.FileSystem.from_uri(self._url.replace("s3a://", "s3://", 1))
        except (OSError, ValueError) as error:
            raise InputError(f"The store {self._url} cannot be opened on an executor: {error}") from error
