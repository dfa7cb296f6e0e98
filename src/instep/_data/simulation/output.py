"""A folder of synthetic data that appears whole or not at all."""

import secrets
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from instep._base.errors import InputError
from instep._base.files import writing
from instep._base.spelling import setting


def check_range(name: str, value: float, least: float, most: float) -> None:
    if not least <= value <= most:
        raise InputError(f"{setting(name)} is {value}. Give a number from {least:,} to {most:,}.")


@contextmanager
def new_folder(out: str | Path, size: int, readme: str) -> Iterator[Path]:
    """Yield a scratch folder that becomes `out`, which must be new or empty, with `size` bytes of room."""
    out = Path(out).resolve()
    scratch = out.with_name(f".{secrets.token_hex(4)}.partial.{out.name}")
    with writing(out, setting("out")), ExitStack() as undo:
        undo.callback(shutil.rmtree, scratch, ignore_errors=True)
        if out.exists() and (not out.is_dir() or any(out.iterdir())):
            raise InputError(
                f"{out} is in use, and is never overwritten. Give {setting('out')} a new or empty folder."
            )
        scratch.mkdir(parents=True)
        if size > (free := shutil.disk_usage(scratch).free):
            raise InputError(
                f"{out} needs {size / 1e9:,.1f} GB, and its disk has {free / 1e9:,.1f}. Ask for less."
            )
        (scratch / "README.txt").write_text(readme + "\n", encoding="utf-8")
        yield scratch
        if out.exists():  # it may be a shell's working folder, so it is filled and not replaced
            for path in scratch.iterdir():
                shutil.move(path, out / path.name)
        else:
            scratch.rename(out)
