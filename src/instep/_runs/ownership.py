"""Whether instep wrote a file, told from what the file holds.

A list of names would prove nothing: it would go on vouching for a name after a user had put a file there.
"""

import json
import os
import re
from pathlib import Path
from typing import Any

from instep._base.errors import InputError
from instep._base.spelling import setting

# A folder holds one job, and one of these says which.
RECORDS = ("result.json", "summary.json", "sweep.json", "backtest.json")

# Beside `format`. Any other JSON file proves itself with "generator": "instep".
_JSON_KEYS = {
    "result.json": {"status", "name", "config", "system", "data"},
    "forecasts.json": {"columns", "examples"},
    "failure.json": {"kind", "cause", "ranks", "collective", "stacks"},
    "sweep.json": {"directory", "cells", "settings", "network"},
    "summary.json": {"notice", "num_accelerators", "metric"},
    "mlperf_storage_report.json": {"notice", "overall", "runs"},
}
# Within the first bytes, by name or else by suffix.
_MARKS = {
    ".html": rb'<meta name="generator" content="instep">',
    "trace.json": rb'\A\{"otherData":\{"format": \d+, "ranks": ',
    "sweep.csv": rb"\A(\xef\xbb\xbf)?name,status,model,framework,.*,straggler_rank,",
    "sweep.sbatch": rb"#SBATCH --job-name=instep-sweep\n",
    "submit.sh": rb"--job-name=instep-collect ",
}
_HEAD_BYTES = 2**14
_LARGEST_JSON = 2**28


def is_own(path: Path) -> bool:
    """Whether `path` is a file that instep wrote. It writes no links."""
    if path.is_symlink() or not path.is_file():
        return False
    try:
        with path.open("rb") as file:
            if mark := _MARKS.get(path.name) or _MARKS.get(path.suffix):
                return re.search(mark, file.read(_HEAD_BYTES)) is not None
            if path.suffix == ".safetensors":
                header = json.loads(file.read(min(int.from_bytes(file.read(8), "little"), _LARGEST_JSON)))
                return "instep.progress" in header or "instep_format" in header["__metadata__"]
            if path.suffix == ".json":
                return _is_own_json(re.sub(r"-\d+\.json$", ".json", path.name), file.read(_LARGEST_JSON))
            return re.search(_MARKS[".html"], file.read(_HEAD_BYTES)) is not None  # a page under any name
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        return False


def _is_own_json(name: str, content: bytes) -> bool:
    document: Any = json.loads(content)
    if not isinstance(document, dict):
        return False
    has_keys = name in _JSON_KEYS and _JSON_KEYS[name] | {"format"} <= document.keys()
    return has_keys or document.get("generator") == "instep"


def check_replaceable(path: Path, given_as: str = "out") -> None:
    """Refuse a path at which writing would lose something that instep did not write."""
    if os.path.lexists(path) and not _is_empty(path) and not is_own(path):
        raise foreign(path, given_as)


def foreign(path: Path, given_as: str = "out") -> InputError:
    return InputError(
        f"{path} exists, and instep did not write it, so it is left alone. "
        f"Move it, or choose another {setting(given_as)}."
    )


def holds_logs(folder: Path) -> bool:
    return any(not _is_empty(path) for path in folder.glob("logs/rank-*.log"))


def vouches_for_logs(folder: Path) -> bool:
    """A log is whatever a rank printed, so only a file beside it can say whose it is."""
    witnesses = [folder / name for name in (*RECORDS, "failure.json", "trace.json")]
    return any(map(is_own, [*witnesses, *folder.glob("logs/failure-*.json")]))


def _is_empty(path: Path) -> bool:
    return path.is_file() and not path.is_symlink() and not path.stat().st_size
