"""Objects in an S3-compatible store. Credentials, region and endpoint are AWS's usual settings."""

import errno
import os
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from tempfile import SpooledTemporaryFile
from typing import IO, Any

from instep._base.extras import require

_PART_BYTES = 2**26
_PARTS_BEFORE_DOUBLING = 1000  # an object has 10,000 parts at most
_clients: dict[tuple[int, str | None], Any] = {}
_clients_lock = threading.Lock()


def _client() -> Any:
    key = os.getpid(), os.environ.get("AWS_ENDPOINT_URL")
    with _clients_lock:
        if key not in _clients:
            session = require("botocore.session", extra="s3", purpose="Storage on S3").get_session()
            from botocore.config import Config

            retries = {"mode": "standard", "total_max_attempts": 3}
            config = Config(max_pool_connections=1024, connect_timeout=10, retries=retries)
            _clients[key] = session.create_client("s3", config=config)
        return _clients[key]


@contextmanager
def _requesting() -> Iterator[Any]:
    """The client, with its failures turned into the OSErrors of a file system."""
    errors = require("botocore.exceptions", extra="s3", purpose="Storage on S3")
    try:
        yield _client()
    except errors.ClientError as error:
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        code = {403: errno.EACCES, 404: errno.ENOENT, 412: errno.EEXIST, 416: errno.ERANGE}
        raise OSError(code.get(status, errno.EIO), str(error)) from error
    except (errors.BotoCoreError, ValueError) as error:
        advice = "check AWS_ENDPOINT_URL, AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
        raise OSError(errno.EIO, f"{error}; {advice}") from error


class _Get:
    """One ranged GET, read as it arrives."""

    def __init__(self, place: dict[str, str], start: int, stop: int) -> None:
        with _requesting() as client:
            response = client.get_object(**place, Range=f"bytes={start}-{stop - 1}")
        self.body, self.at, self.end = response["Body"], start, start + response["ContentLength"]
        self.object_size = int(response["ContentRange"].rpartition("/")[2])


class _Handle:
    """A run of sequential reads is one GET. The first also tells the size, so there is no HEAD.

    That first one stays open while a format looks at the file's footer.
    """

    def __init__(self, place: dict[str, str]) -> None:
        self._place = place
        try:
            self._gets = [_Get(place, 0, S3Store.transfer_size)]
        except OSError as error:
            if error.errno != errno.ERANGE:  # an empty object has no byte 0
                raise
            self._gets = []
        self.size = self._gets[0].object_size if self._gets else 0

    def read_into(self, buffer: memoryview, offset: int, until: int) -> int:
        get = next((get for get in self._gets if get.at == offset < get.end), None)
        if get is None:
            if len(self._gets) > 1:
                self._gets.pop().body.close()
            get = _Get(self._place, offset, max(until, offset + len(buffer)))
            self._gets.append(get)
        with _requesting():
            data = get.body.read(min(len(buffer), get.end - offset))
        buffer[: len(data)] = data
        get.at += len(data)
        return len(data)

    def close(self) -> None:
        for get in self._gets:
            get.body.close()


class S3Store:
    cached = False
    remote = True
    transfer_size = 2**22

    def __init__(self, bucket: str, prefix: str) -> None:
        self._bucket = bucket
        self._prefix = f"{prefix}/" if prefix else ""

    def _place(self, name: str) -> dict[str, str]:
        return {"Bucket": self._bucket, "Key": self._prefix + name}

    def locate(self, name: str = "") -> str:
        return f"s3://{self._bucket}/{self._prefix}{name}"

    def names(self, folder: str) -> Iterator[str]:
        with _requesting() as client:
            listing = client.get_paginator("list_objects_v2")
            for page in listing.paginate(Bucket=self._bucket, Prefix=f"{self._prefix}{folder}/"):
                yield from (entry["Key"].removeprefix(self._prefix) for entry in page.get("Contents", ()))

    def open(self, name: str) -> _Handle:
        return _Handle(self._place(name))

    def size(self, name: str) -> int:
        with _requesting() as client:
            return client.head_object(**self._place(name))["ContentLength"]

    @contextmanager
    def create(self, name: str) -> Iterator[IO[bytes]]:
        with SpooledTemporaryFile(max_size=_PART_BYTES) as file:
            yield file
            file.seek(0)
            self.write(name, map(memoryview, iter(partial(file.read, self.transfer_size), b"")))

    def write(self, name: str, chunks: Iterable[memoryview]) -> None:
        place, parts = self._place(name), _parts(chunks)
        first = next(parts, bytearray())
        with _requesting() as client:
            if len(first) < _PART_BYTES:
                client.put_object(**place, Body=first, IfNoneMatch="*")
                return
            upload = place | {"UploadId": client.create_multipart_upload(**place)["UploadId"]}
            try:
                sent: list[dict[str, Any]] = []
                part: bytearray | None = first
                while part is not None:
                    tag = client.upload_part(**upload, PartNumber=len(sent) + 1, Body=part)["ETag"]
                    sent.append({"ETag": tag, "PartNumber": len(sent) + 1})
                    part = next(parts, None)
                client.complete_multipart_upload(**upload, MultipartUpload={"Parts": sent}, IfNoneMatch="*")
            except BaseException:
                with suppress(Exception):
                    client.abort_multipart_upload(**upload)
                raise

    def remove(self, name: str) -> None:
        with _requesting() as client:
            client.delete_object(**self._place(name))

    def make_folders(self, folders: Iterable[str]) -> None:
        """A bucket has no folders."""

    def remove_folder(self, folder: str) -> None:
        """A bucket has no folders."""

    def discard_unfinished(self) -> None:
        """An unfinished upload is not an object."""

    def evict(self, name: str) -> None:
        """The client caches nothing."""

    def free_bytes(self) -> None:
        """S3 has no way to ask."""


def _parts(chunks: Iterable[memoryview]) -> Iterator[bytearray]:
    part, count = bytearray(), 0
    for chunk in chunks:
        part += chunk
        if len(part) >= _PART_BYTES << (count // _PARTS_BEFORE_DOUBLING):
            yield part
            part, count = bytearray(), count + 1
    if part:
        yield part
