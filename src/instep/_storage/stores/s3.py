"""Objects in an S3-compatible store."""

import errno
import re
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from tempfile import SpooledTemporaryFile
from typing import IO, Any

from instep._storage.stores.s3_client import Client, as_os_errors, client

_PART_BYTES = 2**26
_PARTS_BEFORE_DOUBLING = 1000  # an object has 10,000 parts at most
_LEAST_READ = 2**14
_WRITER = "instep-writer"  # in an object's metadata: which call of `write` stored it


class _Get:
    """One ranged GET, read as it arrives, and asked for again from where it broke off."""

    def __init__(self, s3: Client, place: dict[str, str], start: int, stop: int) -> None:
        self._s3, self._place, self.at, self.end = s3, place, start, stop
        response = self._request()
        self.end = start + response["ContentLength"]
        self.object_size = int(response["ContentRange"].rpartition("/")[2])
        self._version = response.get("ETag")

    def read(self, count: int) -> bytes:
        from botocore.exceptions import BotoCoreError
        from urllib3.exceptions import HTTPError

        for attempt in range(self._s3.attempts):
            if attempt:
                self.close()
                if self._request().get("ETag") != self._version:
                    raise OSError(errno.ESTALE, "it was replaced while it was being read")
            try:
                # A read that breaks off loses what it had, so the next asks for less.
                data = self._body.read(min(count, max(_LEAST_READ, count >> 2 * attempt), self.end - self.at))
            except (BotoCoreError, HTTPError) as error:
                self._s3.note_failure(failure := error)
            else:
                self.at += len(data)
                return data
        raise OSError(errno.EIO, f"it broke off {self._s3.attempts} times at byte {self.at:,} ({failure})")

    def close(self) -> None:
        self._body.close()

    def _request(self) -> dict[str, Any]:
        with as_os_errors():
            response = self._s3.api.get_object(**self._place, Range=f"bytes={self.at}-{self.end - 1}")
        self._body = response["Body"]
        return response


class _Handle:
    """A run of sequential reads is one GET. The first also tells the size, so there is no HEAD.

    That first one stays open while a format looks at the file's footer.
    """

    def __init__(self, s3: Client, place: dict[str, str]) -> None:
        self._get = partial(_Get, s3, place)
        try:
            self._gets = [self._get(0, S3Store.transfer_size)]
        except OSError as error:
            if error.errno != errno.ERANGE:  # an empty object has no byte 0
                raise
            self._gets = []
        self.size = self._gets[0].object_size if self._gets else 0

    def read_into(self, buffer: memoryview, offset: int, until: int) -> int:
        get = next((get for get in self._gets if get.at == offset < get.end), None)
        if get is None:
            if len(self._gets) > 1:
                self._gets.pop().close()
            get = self._get(offset, max(until, offset + len(buffer)))
            self._gets.append(get)
        data = get.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def close(self) -> None:
        for get in self._gets:
            get.close()


class S3Store:
    cached = False
    remote = True
    transfer_size = 2**22

    def __init__(self, bucket: str, prefix: str, stall_timeout: float = 60.0) -> None:
        self._bucket = bucket
        self._prefix = f"{prefix}/" if prefix else ""
        self._stall_timeout = stall_timeout

    @property
    def retries(self) -> int:
        return client(self._stall_timeout).failures

    @contextmanager
    def _requesting(self) -> Iterator[Any]:
        with as_os_errors():
            yield client(self._stall_timeout).api

    def _place(self, name: str) -> dict[str, str]:
        return {"Bucket": self._bucket, "Key": self._prefix + name}

    def _list(self, what: str, key: str, folder: str) -> Iterator[dict[str, Any]]:
        prefix = f"{self._prefix}{folder}/" if folder else self._prefix
        with self._requesting() as api:
            for page in api.get_paginator(what).paginate(Bucket=self._bucket, Prefix=prefix):
                yield from page.get(key, ())

    def locate(self, name: str = "") -> str:
        return f"s3://{self._bucket}/{self._prefix}{name}"

    def names(self, folder: str) -> Iterator[str]:
        for entry in self._list("list_objects_v2", "Contents", folder):
            yield entry["Key"].removeprefix(self._prefix)

    def open(self, name: str) -> _Handle:
        with as_os_errors():
            return _Handle(client(self._stall_timeout), self._place(name))

    def size(self, name: str) -> int:
        with self._requesting() as api:
            return api.head_object(**self._place(name))["ContentLength"]

    @contextmanager
    def create(self, name: str) -> Iterator[IO[bytes]]:
        with SpooledTemporaryFile(max_size=_PART_BYTES) as file:
            yield file
            file.seek(0)
            self.write(name, map(memoryview, iter(partial(file.read, self.transfer_size), b"")))

    def write(self, name: str, chunks: Iterable[memoryview]) -> None:
        place, parts, writer = self._place(name), _parts(chunks), secrets.token_hex(8)
        first = next(parts, bytearray())
        try:
            with self._requesting() as api:
                if len(first) < _PART_BYTES:
                    api.put_object(**place, Body=first, Metadata={_WRITER: writer}, IfNoneMatch="*")
                else:
                    begun = api.create_multipart_upload(**place, Metadata={_WRITER: writer})
                    _upload(api, place | {"UploadId": begun["UploadId"]}, first, parts)
        except (FileExistsError, FileNotFoundError):
            # A write that was stored, and whose answer was lost, is sent again and finds itself there.
            if self._writer_of(name) != writer:
                raise

    def _writer_of(self, name: str) -> str | None:
        with suppress(OSError), self._requesting() as api:
            metadata = api.head_object(**self._place(name))["Metadata"]
            return {key.lower(): value for key, value in metadata.items()}.get(_WRITER)
        return None

    def remove(self, name: str) -> None:
        with self._requesting() as api:
            api.delete_object(**self._place(name))

    def make_folders(self, folders: Iterable[str]) -> None:
        """A bucket has no folders."""

    def remove_folder(self, folder: str) -> None:
        """A bucket has no folders."""

    def discard_unfinished(self, folder: str, names: str = ".*") -> None:
        """The parts of an open upload are charged for, though no listing of objects shows them."""
        for upload in list(self._list("list_multipart_uploads", "Uploads", folder)):
            if re.fullmatch(names, upload["Key"].removeprefix(self._prefix)):
                with suppress(FileNotFoundError), self._requesting() as api:
                    api.abort_multipart_upload(
                        Bucket=self._bucket, Key=upload["Key"], UploadId=upload["UploadId"]
                    )

    def evict(self, name: str) -> None:
        """The client caches nothing."""

    def free_bytes(self) -> None:
        """S3 has no way to ask."""


def _upload(api: Any, upload: dict[str, str], first: bytearray, rest: Iterator[bytearray]) -> None:
    try:
        sent: list[dict[str, Any]] = []
        part: bytearray | None = first
        while part is not None:
            tag = api.upload_part(**upload, PartNumber=len(sent) + 1, Body=part)["ETag"]
            sent.append({"ETag": tag, "PartNumber": len(sent) + 1})
            part = next(rest, None)
        api.complete_multipart_upload(**upload, MultipartUpload={"Parts": sent}, IfNoneMatch="*")
    except BaseException:
        with suppress(Exception):
            api.abort_multipart_upload(**upload)
        raise


def _parts(chunks: Iterable[memoryview]) -> Iterator[bytearray]:
    part, count = bytearray(), 0
    for chunk in chunks:
        part += chunk
        if len(part) >= _PART_BYTES << (count // _PARTS_BEFORE_DOUBLING):
            yield part
            part, count = bytearray(), count + 1
    if part:
        yield part
