"""From what the user names to a list of files, with the values that Hive-style folders give them."""

import logging
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from itertools import takewhile
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import fsspec
import pyarrow as pa
from fsspec.implementations.local import LocalFileSystem

from instep._base.errors import InputError, listing
from instep._base.extras import require
from instep._base.files import natural_key
from instep._base.urls import locate

log = logging.getLogger(__name__)

_SUFFIXES = (".parquet", ".parq", ".pq")
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


@dataclass(frozen=True, slots=True)
class File:
    """`filesystem` is fsspec's or pyarrow's, or None for a local file."""

    path: str
    size: int
    filesystem: Any = None
    partition: Mapping[str, pa.Scalar] = field(default_factory=dict)
    version: int | str | None = None  # a local file's modification time, or an object's ETag

    def __post_init__(self) -> None:
        if self.filesystem is None and self.version is None:
            with suppress(OSError):  # reading it will say what is wrong
                object.__setattr__(self, "version", Path(self.path).stat().st_mtime_ns)

    def __str__(self) -> str:
        of_fsspec = isinstance(self.filesystem, fsspec.AbstractFileSystem)
        return self.filesystem.unstrip_protocol(self.path) if of_fsspec else self.path

    @contextmanager
    def open(self, allocator: pa.MemoryPool | None = None) -> Iterator[Any]:
        version = None
        if self.filesystem is None:
            file = pa.OSFile(self.path, memory_pool=allocator)
            version = Path(self.path).stat().st_mtime_ns
        elif isinstance(self.filesystem, fsspec.AbstractFileSystem):
            # fsspec's own read-ahead would fetch megabytes of columns that nobody asked for.
            remote = self.filesystem.open(self.path, "rb", cache_type="none")
            file = pa.PythonFile(remote, mode="r")
            version = getattr(remote, "details", {}).get("ETag") if self.version else None
        else:
            file = self.filesystem.open_input_file(self.path)
        with file:
            if file.size() != self.size or version not in (None, self.version):
                raise self.changed()
            yield file
            # It may have been rewritten in place while it was read.
            if self.filesystem is None and Path(self.path).stat().st_mtime_ns != version:
                raise self.changed()

    def changed(self) -> InputError:
        return InputError(f"{self} has changed since the loader was made. Make a new loader.")


def list_files(names: Sequence[Any], storage_options: Mapping[str, Any]) -> list[File]:
    """Files in the order given; within a folder or a glob, in natural order."""
    if not names:
        raise InputError("The list of files is empty. If it came from a glob, check the pattern.")
    files, roots = [], []
    for name in names:
        if not isinstance(name, str | os.PathLike):
            raise InputError(
                f"A {type(name).__name__} cannot be loaded. Give a Parquet file, folder, glob or URL, "
                "a list of them, a pyarrow table or dataset, or a pandas frame."
            )
        root, found = _expand(os.fspath(name), storage_options)
        roots.append(root)
        files += found
    seen = set()
    for file in files:
        if str(file) in seen:
            raise InputError(f"{file} is named twice, so its rows would come twice an epoch. Name it once.")
        seen.add(str(file))
    levels = zip(*(root.split("/") for root in roots), strict=False)
    return _with_partitions(files, len(list(takewhile(lambda level: len(set(level)) == 1, levels))))


def _expand(name: str, storage_options: Mapping[str, Any]) -> tuple[str, list[File]]:
    """The folder that the name starts from, and its files."""
    if name.startswith(("s3://", "s3a://")):
        require("s3fs", extra="s3", purpose=f"Reading {name}")
    try:
        filesystem, path = locate(name, **storage_options)
        filesystem.invalidate_cache()
        if filesystem.isfile(path):
            root, details = path.rpartition("/")[0], {path: filesystem.info(path)}
        elif re.search(r"[*?[]", path) and not filesystem.isdir(path):
            root = re.split(r"[*?[]", path)[0].rpartition("/")[0]
            details = {}
            for match, about in filesystem.glob(path, detail=True).items():
                details |= _find(filesystem, match) if about["type"] == "directory" else {match: about}
            details = _data_files(details, root)
        else:
            root, details = path.rstrip("/"), _data_files(_find(filesystem, path), path)
        sizes = {
            path: filesystem.size(path) if about.get("islink") else about["size"]
            for path, about in details.items()
        }
    except Exception as error:  # every filesystem has exceptions of its own
        hint = " Check the URL and storage_options." if "://" in name else ""
        raise InputError(f"{name} cannot be listed: {error}.{hint}") from error
    if not sizes:
        raise InputError(
            f"There is no Parquet file at {name}. Check the path; names that start with _ or . are skipped."
        )
    remote = None if isinstance(filesystem, LocalFileSystem) else filesystem
    return root, [
        File(path, sizes[path], remote, version=details[path].get("ETag"))
        for path in sorted(sizes, key=natural_key)
    ]


def _find(filesystem: Any, folder: str) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for path, about in filesystem.find(folder, detail=True).items():
        linked_folder = about.get("islink") and path != folder and filesystem.isdir(path)
        found |= _find(filesystem, path + "/") if linked_folder else {path: about}
    return found


def _data_files(details: dict[str, Any], root: str) -> dict[str, Any]:
    """Without markers and scratch folders. A suffix is asked for only if some have it: Hive's have none."""
    visible = [
        path
        for path in details
        if not path.endswith("/")
        and not any(part.startswith(("_", ".")) and "=" not in part for part in path[len(root) :].split("/"))
    ]
    named = [path for path in visible if path.lower().endswith(_SUFFIXES)] or visible
    if len(named) < len(visible):
        log.warning("Skipped in %s, as not Parquet by name: %s", root, listing(sorted({*visible} - {*named})))
    return {path: details[path] for path in named}


def _with_partitions(files: list[File], common_folders: int) -> list[File]:
    texts = []
    for file in files:
        folders = (folder.partition("=") for folder in file.path.split("/")[common_folders:-1])
        texts.append({unquote(key): unquote(value) for key, equals, value in folders if equals})
    values = {}
    for key in dict.fromkeys(key for text in texts for key in text):
        found = [None if text.get(key) == _HIVE_NULL else text.get(key) for text in texts]
        whole = all(re.fullmatch(r"-?\d{1,18}", value) for value in found if value is not None)
        values[key] = pa.array(found, pa.string()).cast(pa.int64() if whole else pa.string())
    return [
        replace(file, partition={key: values[key][number] for key in text})
        for number, (file, text) in enumerate(zip(files, texts, strict=True))
    ]
