"""Variables from MAT files: SciPy reads versions 5 to 7, and h5py reads 7.3."""

import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from instep._base.extras import require
from instep._data.limits import check_expansion
from instep._data.sources.files import Source

_COMPRESSED = 15


def is_mat(source: Source) -> bool:
    return source.head.startswith(b"MATLAB ") or source.head[124:128] in (b"\0\1IM", b"\1\0MI")


def variable_names(source: Source) -> list[str]:
    with source.failing_as("MAT file", Exception):
        if _is_hdf5(source):
            with _hdf5(source) as file:
                return [name for name in file if not name.startswith("#")]
        from scipy.io import whosmat

        return [name for name, _, _ in whosmat(source.seekable(), appendmat=False)]


def load(source: Source, names: list[str], fields: tuple[str, ...] = ()) -> dict[str, Any]:
    """Those of the variables that the file has. A struct is a dict of those of `fields` that it has."""
    with source.failing_as("MAT file", Exception):
        if _is_hdf5(source):
            with _hdf5(source) as file:
                return {name: _from_hdf5(file[name], fields, source) for name in names if name in file}
        from scipy.io import loadmat

        content = source.seekable()
        _check_sizes(source, Path(content).read_bytes() if isinstance(content, str) else content.getvalue())
        found = loadmat(content, variable_names=names, appendmat=False)
    for name, value in found.items():
        if name in names and value.dtype.names and value.size == 1:
            found[name] = {field: value.flat[0][field] for field in fields if field in value.dtype.names}
    return {name: found[name] for name in names if name in found}


def _is_hdf5(source: Source) -> bool:
    return source.head[512:516] == b"\x89HDF"


@contextmanager
def _hdf5(source: Source) -> Iterator[Any]:
    with require("h5py", extra="hdf5", purpose=f"Reading {source}, a MAT 7.3 file,").File(
        source.seekable()
    ) as file:
        yield file


def _from_hdf5(node: Any, fields: tuple[str, ...], source: Source) -> Any:
    if hasattr(node, "keys"):
        if "MATLAB_sparse" in node.attrs:
            from scipy.sparse import csc_array

            shape = (int(node.attrs["MATLAB_sparse"]), len(node["jc"]) - 1)
            return csc_array(tuple(_from_hdf5(node[key], (), source) for key in ("data", "ir", "jc")), shape)
        return {field: _from_hdf5(node[field], (), source) for field in fields if field in node}
    if node.attrs.get("MATLAB_empty") or node.dtype.kind == "O":  # cells are references, and are not followed
        return np.empty((0, 0))
    check_expansion(source, node.id.get_storage_size(), node.nbytes)
    return np.asarray(node[()]).T  # MATLAB stores columns first


def _check_sizes(source: Source, content: bytes) -> None:
    """Each variable says how long it is, and a compressed one how long it becomes."""
    order = "<" if content[126:128] == b"IM" else ">"
    at, expanded = 128, 0
    while at + 8 <= len(content):
        kind, size = struct.unpack_from(f"{order}II", content, at)
        if kind == _COMPRESSED:
            start = zlib.decompressobj().decompress(content[at + 8 : at + 1032], 8)
            expanded += struct.unpack(f"{order}II", start)[1]
        at += 8 + size
    if at > len(content) or len(content) <= 128:
        raise EOFError(f"it has {len(content):,} bytes, and needs at least {max(at, 136):,}")
    check_expansion(source, len(content), expanded)
