"""Data at an fsspec URL, such as s3://. It is copied to the cache, and again only when it has changed."""

import hashlib
import logging
import re
import shutil
from pathlib import Path, PurePosixPath
from typing import Any

from instep._base.errors import InputError
from instep._base.extras import require
from instep._base.files import read_json, replacing, write_json
from instep._base.host.machine import cache_root, forget_unused
from instep._base.urls import HIDDEN, locate, without_secrets
from instep._data.limits import MAX_FILES

logger = logging.getLogger(__name__)

STORE_MARKS = (".zgroup", "zarr.json", ".zmetadata")
_VERSIONS = ("ETag", "etag", "generation", "mtime", "LastModified", "last_modified", "Last-Modified")


def fetch(url: str) -> tuple[Path, str, str] | None:
    """A local folder, the URL that it mirrors, and the name or pattern in it that `url` stands for.

    None for a Zarr store, which is read where it is.
    """
    from filelock import FileLock

    shown = without_secrets(url)
    if f"{HIDDEN}@" in url or url.endswith(f"?{HIDDEN}"):
        raise InputError(f"A run does not store the secret part of {shown}. Give the whole URL as the data.")
    if url.startswith(("s3://", "s3a://")):
        require("s3fs", extra="s3", purpose=f"Reading {shown}")
    entry = cache_root() / "downloads" / hashlib.sha256(url.encode(errors="replace")).hexdigest()[:24]
    try:
        filesystem, path = locate(url)
        filesystem.invalidate_cache()
        listed = _list(filesystem, path.rstrip("/"), on_web=url.startswith(("http://", "https://")))
        if listed is None:
            return None
        root, name, files = listed
        if not files or len(files) > MAX_FILES:
            has = f"more than {MAX_FILES:,} files" if files else "nothing"
            raise InputError(f"There is {has} at {shown}. Check the URL.")
        entry.mkdir(0o700, parents=True, exist_ok=True)
        with FileLock(entry.with_suffix(".lock")):
            _mirror(filesystem, root, files, entry, shown)
    except (InputError, MemoryError):
        raise
    except FileNotFoundError as error:
        cause = error if shown == url else None  # it repeats the URL
        raise InputError(f"There is nothing at {shown}. Check the URL.") from cause
    except Exception as error:  # every filesystem has exceptions of its own
        said = without_secrets(str(error) or type(error).__name__)
        raise InputError(f"{shown} cannot be read: {said}. Check the URL, and the credentials.") from (
            error if shown == url else None
        )
    return entry / "files", filesystem.unstrip_protocol(root), name


def _list(filesystem: Any, path: str, on_web: bool) -> tuple[str, str, dict[str, Any]] | None:
    """The folder above the files, what is meant within it, and the files' details."""
    mark = None if on_web else re.search(r"[*?[]", path)
    root = path[: mark.start() if mark else (path + "?").index("?")].rpartition("/")[0]
    name = _below(root, path)
    if name.lower().endswith(".zarr"):
        return None
    files: dict[str, Any] = {}
    if mark:
        for match, about in filesystem.glob(path, detail=True).items():
            files |= filesystem.find(match, detail=True) if about["type"] == "directory" else {match: about}
    elif on_web or not filesystem.isdir(path):
        files = {path: filesystem.info(path)}
    elif any(filesystem.exists(f"{path}/{mark}") for mark in STORE_MARKS):
        return None
    else:
        files = filesystem.find(path, detail=True)
    for file in [file for file in files if file.endswith((".cfg", ".CFG"))]:  # COMTRADE's samples
        samples = file[:-3] + ("dat" if file.endswith("g") else "DAT")
        if samples not in files and filesystem.exists(samples):
            files[samples] = filesystem.info(samples)
    return root, name, {file: about for file, about in files.items() if not file.endswith("/")}


def _below(root: str, path: str) -> str:
    name = path.removeprefix(root).lstrip("/")
    return name.partition("?")[0] if "://" in root else name


def _mirror(filesystem: Any, root: str, files: dict[str, Any], entry: Path, url: str) -> None:
    record, folder = entry / "versions.json", entry / "files"
    held = read_json(record) if record.exists() else {}
    versions, wanted = {}, {}
    for file, about in files.items():
        name = _below(root, file)
        if ".." in PurePosixPath(name).parts or not name:
            raise InputError(f"{url} holds {file!r}, which cannot be a file's name. Name the files to read.")
        stamps = [str(about[key]) for key in _VERSIONS if about.get(key)]
        versions[name] = [about.get("size") or 0, *stamps]
        if not (stamps and held.get(name) == versions[name] and (folder / name).is_file()):
            wanted[file] = folder / name
    for name in held.keys() - versions.keys():
        (folder / name).unlink(missing_ok=True)
    if wanted:
        forget_unused(entry)
    size, room = sum(files[file].get("size") or 0 for file in wanted), shutil.disk_usage(entry).free
    if size > room:
        raise InputError(
            f"{url} holds {size / 1e9:,.1f} GB, and {entry.parent} has room for {room / 1e9:,.1f}. "
            "Set INSTEP_CACHE to a folder on a larger disk."
        )
    if wanted:
        logger.info("Copying %s into %s.", url, entry)
    # Recorded before too, with no versions, so that what an interrupted copy leaves is known and renewed.
    write_json(
        record, {name: None if folder / name in wanted.values() else v for name, v in versions.items()}
    )
    for file, target in wanted.items():
        target.parent.mkdir(parents=True, exist_ok=True)
        with replacing(target, durable=False) as scratch:
            filesystem.get_file(file, str(scratch))
    write_json(record, versions)
