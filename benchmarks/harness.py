"""What every benchmark needs: its result type, fair timing, real data, and rivals' environments."""

import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter

ROOT = Path(__file__).resolve().parents[1]


class Unavailable(Exception):
    """The benchmark cannot run on this machine, for the reason given."""


@dataclass(frozen=True)
class Figure:
    """One row of the table. The page leaves out any target: a run says where one is not `met`."""

    what: str
    measured: str
    target: str = ""
    met: bool | None = None


def real_data() -> Path:
    folder = Path(os.environ.get("INSTEP_TEST_DATA", ROOT.parent / "shared/data"))
    if not folder.is_dir():
        raise Unavailable(f"real data is not at {folder}; set INSTEP_TEST_DATA")
    return folder


def best_seconds(
    contenders: Mapping[str, Callable[[], object]],
    repeats: int = 3,
    clock: Callable[[], float] = perf_counter,
) -> dict[str, float]:
    """Each contender's best time. They take turns, so that a noisy spell falls on all alike."""
    best = dict.fromkeys(contenders, float("inf"))
    for _ in range(repeats):
        for name, contender in contenders.items():
            start = clock()
            contender()
            best[name] = min(best[name], clock() - start)
    return best


def rival_python(name: str, *pip_installs: list[str]) -> Path:
    """The interpreter of a rival's own environment, built on first use by these `pip install` calls."""
    folder = ROOT / ".rivals" / name
    python = folder / "bin/python"
    installs = [[str(python), "-m", "pip", "install", "-q", *arguments] for arguments in pip_installs]
    _build_once(folder, [[sys.executable, "-m", "venv", str(folder)], *installs])
    return python


def extra_packages(name: str, *requirements: str) -> Path:
    """A folder for `sys.path` with just these packages, which use this environment's torch."""
    folder = ROOT / ".rivals" / name
    install = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", str(folder)]
    _build_once(folder, [[*install, *requirements]])
    return folder


def rival_conda(name: str, *packages: str) -> Path:
    """The prefix of a rival's conda-forge environment, built on first use."""
    folder = ROOT / ".rivals" / name
    _build_once(folder, [["micromamba", "create", "-qy", "-p", str(folder), "-c", "conda-forge", *packages]])
    return folder


def _build_once(folder: Path, commands: list[list[str]]) -> None:
    if (folder / "ready").exists():
        return
    shutil.rmtree(folder, ignore_errors=True)
    for command in commands:
        try:
            subprocess.run(command, check=True, stdout=sys.stderr)
        except (OSError, subprocess.CalledProcessError) as error:
            raise Unavailable(f"the rival {folder.name} does not install: {error}") from error
    (folder / "ready").touch()
