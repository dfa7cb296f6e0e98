"""From what the user typed to files, and from a file to its bytes, uncompressed."""

import glob
import io
import lzma
import os
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import IO, Any
from urllib.parse import unquote

from instep._base.errors import InputError, listing
from instep._base.files import natural_key
from instep._base.urls import without_secrets
from instep._data.limits import MAX_FILES, check_expansion
from instep._data.sources import remote
from instep._runs import is_own

_CODECS = {b"\x1f\x8b": "gzip", b"\xfd7zXZ": "lzma", b"\x28\xb5\x2f\xfd": "zstd"}
_CODECS |= {b"BZh%d1AY" % level: "bz2" for level in range(1, 10)}
_PACKED = (".gz", ".bz2", ".xz", ".zst", ".zip")
_RECORD = {".cfg": ".dat", ".dat": ".cfg"}  # COMTRADE's two halves
_PAPERS = re.compile(
    r"(?i)^(read_?me|licen[cs]e|meta_?dat|notes?\b|legend|descri|codebook|terms|copyright)|"
    r"(meta_?data|dictionary|_notes)\.\w+$|\.(md|rst|pdf|html?|docx?|rtf|png|jpe?g|names)$"
)
ZIP = b"PK\x03\x04"


@dataclass
class Source:
    """One file, or one Zarr store. `folder` is the folder that the user named, if it was found in one."""

    path: Path
    folder: Path | None = None
    piped: bytes | None = None  # a pipe can be read only once
    head: bytes = b""  # the first bytes, uncompressed: what readers recognise a file by
    packed: bool = False
    partition: dict[str, str] = field(default_factory=dict)  # from Hive's key=value folders
    url: str | None = None  # where it was copied from; a store is read from there
    is_store: bool = False
    papers: list[str] = field(default_factory=list)  # the notes in its archive
    label: str | None = None  # for messages, if the user never saw its path
    keep: Callable[[Any], Any] | None = None  # of Parquet: from some cells to those of one rank's series

    def __str__(self) -> str:
        return self.label or (without_secrets(self.url) if self.url else str(self.path))

    def files(self) -> list[Path]:
        """The local files whose change would change the data. None are known for a pipe or a remote store."""
        if self.is_store:
            return [] if self.url else sorted(path for path in self.path.rglob("*") if path.is_file())
        other = self.sibling(_RECORD[self.suffix]) if self.suffix in _RECORD else None
        return [] if self.piped is not None else [self.path, *([other.path] if other else [])]

    def stored_bytes(self) -> int:
        return len(self.piped or b"") + sum(path.stat().st_size for path in self.files() if path.exists())

    def sibling(self, suffix: str) -> "Source | None":
        """The file of the same name with this suffix, in either case and perhaps compressed."""
        for ending in (own + packing for packing in ("", *_PACKED) for own in (suffix, suffix.upper())):
            if (path := Path(self.stem + ending)).is_file():
                return Source(path, url=self.url and self.url.removesuffix(self.path.name) + path.name)
        return None

    @property
    def plain_path(self) -> Path:
        """The path without a compressor's suffix."""
        return self.path.with_suffix("") if self.path.suffix.lower() in _PACKED else self.path

    @property
    def stem(self) -> str:
        """The whole path without its suffixes, which names the file's series."""
        return str(self.plain_path.with_suffix(""))

    @property
    def suffix(self) -> str:
        return self.plain_path.suffix.lower()

    def peek(self) -> "Source":
        self.head = b"" if self.is_store else next(self.blocks(1024), b"")
        return self

    def blocks(self, size: int, first: int | None = None) -> Iterator[bytes]:
        """The content in blocks of `size` bytes, after one of `first` bytes."""
        with self.failing_as("file"), ExitStack() as stack:
            raw: IO[bytes] = stack.enter_context(
                self.path.open("rb") if self.piped is None else io.BytesIO(self.piped)
            )
            stream = stack.enter_context(self._unpacked(raw))
            self.packed = stream is not raw
            total = 0
            while block := stream.read(size if total else first or size):
                total += len(block)
                if self.packed:
                    check_expansion(self, raw.tell(), total)
                yield block

    def seekable(self) -> Any:
        """A name or a file, for a library that seeks."""
        if self.packed or self.piped is not None:
            return io.BytesIO(b"".join(self.blocks(1 << 22)))
        return str(self.path)

    def open_archive(self) -> zipfile.ZipFile:
        archive = zipfile.ZipFile(self.seekable())
        members = archive.infolist()
        check_expansion(self, sum(m.compress_size for m in members), sum(m.file_size for m in members))
        return archive

    @contextmanager
    def failing_as(self, what: str, *errors: type[Exception]) -> Iterator[None]:
        """Turn a library's complaint about this file into one that names it."""
        complaints: tuple[type[Exception], ...]
        complaints = (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, *errors)
        try:
            yield
        except (InputError, MemoryError):
            raise
        except complaints as error:
            if isinstance(error, OSError) and error.errno and error.filename:
                raise InputError(f"{self} cannot be read: {error.strerror}.") from error
            raise InputError(
                f"{self} is a truncated or damaged {what} ({str(error).strip()[:200]}). "
                "Copy or export it again."
            ) from error

    def _unpacked(self, raw: IO[bytes]) -> Any:
        magic = raw.read(8)
        raw.seek(0)
        codec = next((name for start, name in _CODECS.items() if magic.startswith(start)), None)
        if codec == "zstd":
            return import_module("pyarrow").CompressedInputStream(raw, codec)
        if codec:
            return import_module(codec).open(raw)
        if not (magic.startswith(ZIP) and self.path.suffix.lower() == ".zip"):
            return raw
        archive = zipfile.ZipFile(raw)
        files = [
            m for m in archive.infolist() if not m.is_dir() and not Path(m.filename).name.startswith(".")
        ]
        for is_paper in (_PAPERS.search, lambda name: name.lower().endswith(".txt")):
            files = [m for m in files if not is_paper(Path(m.filename).name)] or files
        self.papers = [m.filename for m in archive.infolist() if not (m in files or m.is_dir())]
        if len(files) != 1 or files[0].flag_bits & 1:
            names = listing(member.filename for member in files)
            raise InputError(
                f"{self} is not an archive of one unencrypted table: it holds {names}. Unzip it."
            )
        return archive.open(files[0])


def find_sources(names: Sequence[str | os.PathLike[str]]) -> tuple[list[Source], list[Path]]:
    """The files that these paths, folders and globs stand for, in natural order and once each.

    Also the folders of instep's own runs that lay among them, which are passed over.
    """
    found: dict[Path, Source] = {}
    roots: dict[Path, Path] = {}
    runs: list[Path] = []
    for name in names:
        name, mirror = os.fspath(name), None
        if "://" in name:
            if not (mirror := remote.fetch(name)):
                path = Path(without_secrets(name))
                found[path], roots[path] = Source(path, url=name, is_store=True), path.absolute()
                continue
            name = str(mirror[0] / mirror[2])
        glob_root, paths = _matches(name)
        for path in paths:
            if not path.is_dir():
                sources = [Source(path, piped=None if path.is_file() else _drain(path))]
            elif _is_store(path):
                sources = [Source(path, is_store=True)]
            elif glob_root and is_own(path / "result.json"):
                runs.append(path)
                continue
            else:
                files, inner_runs = _walk(path)
                if not (files or inner_runs):
                    raise InputError(f"{path} is a folder with no files in it. Check the path.")
                sources = [Source(file, path, is_store=file.is_dir()) for file in files]
                runs += inner_runs
            root = _absolute(glob_root or (path if path.is_dir() else path.parent))
            for source in sources:
                source.url = mirror and f"{mirror[1].rstrip('/')}/{source.path.relative_to(mirror[0])}"
                found.setdefault(file := _absolute(source.path), source)
                roots.setdefault(file, root)
    runs = sorted(set(runs), key=natural_key)
    if not found:
        raise InputError(f"There are only instep's runs, and no data: {listing(runs)}. Check the path.")
    for source, partition in zip(found.values(), _partitions(roots), strict=True):
        source.partition = partition
    return sorted(found.values(), key=natural_key), runs


def _absolute(path: Path) -> Path:
    return Path(os.path.abspath(path))  # noqa: PTH100 (links keep their names)


def _partitions(roots: dict[Path, Path]) -> list[dict[str, str]]:
    """Each file's key=value folders below its root, which is the folder named or the start of the glob."""

    def below(root: Path, file: Path) -> dict[str, str]:
        pairs = (name.partition("=") for name in file.parts[len(root.parts) : -1])
        return {unquote(key): unquote(value) for key, equals, value in pairs if equals}

    # A glob that the shell expanded has lost its root: it is where the paths part, if all have the same keys.
    shared = Path(os.path.commonpath(set(roots.values())))
    partitions = [below(shared, file) for file in roots]
    if len(set(map(tuple, partitions))) == 1:
        return partitions
    return [below(root, file) for file, root in roots.items()]


def _matches(name: str) -> tuple[Path | None, list[Path]]:
    """The folder that a glob starts from, if the name is one, and the paths."""
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (the method raises for an unknown user)
    if name and os.path.exists(path):  # noqa: PTH110 (the method raises for a name that is too long)
        return None, [path]
    if mark := re.search(r"[*?[]", str(path)):
        if matches := glob.glob(str(path), recursive=True):  # noqa: PTH207 (the pattern may be absolute)
            return Path(str(path)[: mark.end()]).parent, [Path(match) for match in matches]
        raise InputError(f"{name} does not exist, and no file matches it as a pattern. Check the path.")
    raise InputError(f"{name or repr(name)} does not exist. Check the path.")


def _is_store(folder: Path) -> bool:
    return any((folder / mark).is_file() for mark in remote.STORE_MARKS)


def _walk(folder: Path) -> tuple[list[Path], list[Path]]:
    """The files in it, and the runs."""

    def fail(error: OSError) -> None:
        raise InputError(f"{error.filename} cannot be read: {error.strerror}.")

    def visible(name: str) -> bool:
        return not name.startswith((".", "_", "~$")) or "=" in name

    files: list[Path] = []
    runs: list[Path] = []
    visited = set()
    for parent, folders, names in os.walk(folder, onerror=fail, followlinks=True):
        here = Path(parent)
        is_run = here != folder and "result.json" in names and is_own(here / "result.json")
        runs += [here] * is_run
        is_store = not {*names}.isdisjoint(remote.STORE_MARKS)
        files += [here] * is_store
        if is_run or is_store or here.resolve() in visited:
            folders.clear()
            continue
        visited.add(here.resolve())
        folders[:] = filter(visible, folders)
        paths = (here / name for name in filter(visible, names))
        files += [path for path in paths if path.is_file() or not path.exists()]
        if len(files) > MAX_FILES:
            raise InputError(f"{folder} holds more than {MAX_FILES:,} files. Name a folder inside it.")
    return files, runs


def _drain(pipe: Path) -> bytes:
    most = 1 << 30
    with Source(pipe).failing_as("pipe"), pipe.open("rb") as stream:
        content = stream.read(most)
    if len(content) == most:
        raise InputError(f"{pipe} is a pipe or device that gives more than 1 GiB. Save the data as a file.")
    return content
