"""Take a folder for one job: check that nothing in it would be lost, lock it, and lend a scratch folder."""

import errno
import fcntl
import itertools
import logging
import os
import re
import secrets
import shutil
import socket
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from instep._base.errors import InputError
from instep._base.files import writing
from instep._base.spelling import setting
from instep._runs.ownership import RECORDS, check_replaceable, foreign, holds_logs, is_own, vouches_for_logs

if TYPE_CHECKING:
    from instep._ranks.world import World

logger = logging.getLogger(__name__)

# The lock. It names the job's scratch folder, so that the next job may remove what a killed one left.
_LOCK = ".instep"
_LOCK_TEXT = re.compile(
    r"instep (?:was here|(?P<holder>pid \d+ on .*)\n(?P<scratch>\.[0-9a-f]{16}\.scratch))\n"
)
_OUTER_JOB = "INSTEP_CLAIM"


@dataclass(frozen=True)
class Claim:
    path: Path  # as it was given
    scratch: Path  # absolute, private to this job, and removed when it ends

    @property
    def environment(self) -> dict[str, str]:
        """Lets the processes that this job starts claim the same folder."""
        return {_OUTER_JOB: self.scratch.name}


@contextmanager
def claim(folder: str | os.PathLike[str], writes: Collection[str], given_as: str = "out") -> Iterator[Claim]:
    """Make `folder` and hold it. The system drops the lock however the process ends.

    Args:
        writes: The names of the files and subfolders that the job may write or delete. A file must be
            absent, empty or instep's own (see `ownership`), and a subfolder empty or beside instep's own
            record of the job. In `logs`, other files than ranks' logs may stay.
        given_as: The setting that `folder` came from, for messages.
    """
    path = Path(folder)
    with ExitStack() as undo:
        with writing(path, setting(given_as)):
            _check(path, writes, given_as)
            path.mkdir(parents=True, exist_ok=True)
            scratch = undo.enter_context(_locked(path.absolute(), given_as))
            scratch.mkdir(mode=0o700)
            undo.callback(shutil.rmtree, scratch, ignore_errors=True)
            _check(path, writes, given_as)  # Another job may have ended since the first look.
        yield Claim(path, scratch)


@contextmanager
def claim_on_rank_0(
    world: "World", folder: Path, writes: Collection[str], given_as: str = "out"
) -> Iterator[Claim]:
    """Every rank gets rank 0's claim, or its refusal, before any of them has written a log."""
    with ExitStack() as stack:
        mine = claim(folder, writes, given_as)
        scratch = from_rank_0(world, lambda: str(stack.enter_context(mine).scratch), name="folder")
        yield Claim(folder, Path(scratch))


def from_rank_0(world: "World", action: Callable[[], Any], *, name: str) -> Any:
    """What `action` returns on rank 0, or the InputError that it raises, on every rank."""
    answer: dict[str, Any] = {}
    if world.rank == 0:
        try:
            answer["value"] = action()
        except InputError as error:
            answer["refusal"] = str(error)
    answer = world.gather_values(answer, name=name)[0]
    if "refusal" in answer:
        raise InputError(answer["refusal"])
    return answer["value"]


def new_folder(parent: str | os.PathLike[str], label: str, *, date_first: bool = True) -> Path:
    """Make a dated folder that no other job can get too."""
    words = [f"{datetime.now():%Y%m%d-%H%M%S}", re.sub(r"[^A-Za-z0-9_-]+", "-", label)[-40:]]
    name = "-".join(words if date_first else reversed(words))
    with writing(Path(parent), "folder"):
        Path(parent).mkdir(parents=True, exist_ok=True)
        for number in itertools.count(1):
            folder = Path(parent, name if number == 1 else f"{name}-{number}")
            with suppress(FileExistsError):
                folder.mkdir()
                break
    return folder


def _check(folder: Path, writes: Collection[str], given_as: str) -> None:
    if os.path.lexists(folder) and not folder.is_dir():
        raise InputError(f"{setting(given_as, folder)} is a file. Give a new folder.")
    was_held = _was_held(folder / _LOCK, given_as)
    records = [name for name in RECORDS if is_own(folder / name)]
    others = [name for name in records if name not in writes]
    if not records and is_own(folder / "trace.json"):
        others = ["trace.json"]  # All that a profiled `instep run` has for a record.
    if others:
        raise InputError(
            f"{folder} already holds a run ({others[0]}), which is kept. Choose another {setting(given_as)}."
        )
    for name in writes:
        path = folder / name
        if Path(name).suffix:
            check_replaceable(path, given_as)
        elif not path.is_dir():
            if os.path.lexists(path):
                raise foreign(path, given_as)
        elif name == "logs":
            if holds_logs(folder) and not (was_held or vouches_for_logs(folder)):
                raise foreign(min(path.glob("rank-*.log")), given_as)
        elif not records and any(path.iterdir()):
            raise foreign(path, given_as)


def _was_held(lock: Path, given_as: str) -> bool:
    if not os.path.lexists(lock):
        return False
    with suppress(FileNotFoundError):  # Its job has just ended.
        if lock.is_symlink() or lock.is_dir():
            raise foreign(lock, given_as)
        with lock.open(errors="replace") as file:
            if (text := file.read(1024)) and not _LOCK_TEXT.fullmatch(text):
                raise foreign(lock, given_as)
        return bool(text)
    return False


@contextmanager
def _locked(folder: Path, given_as: str) -> Iterator[Path]:
    """Yields the place for this job's scratch folder."""
    scratch = f".{secrets.token_hex(8)}.scratch"
    with (folder / _LOCK).open("a+", errors="replace") as lock:
        alone = _lock(lock, folder)
        lock.seek(0)
        earlier = _LOCK_TEXT.fullmatch(lock.read(1024))
        holder, its_scratch = earlier.group("holder", "scratch") if earlier else (None, None)
        if alone is False:
            if its_scratch and its_scratch == os.environ.get(_OUTER_JOB):
                yield folder / its_scratch / scratch
                return
            raise InputError(
                f"another job ({holder or 'just started'}) is writing to {folder}. "
                f"Wait for it, or choose another {setting(given_as)}."
            )
        if alone and its_scratch:
            shutil.rmtree(folder / its_scratch, ignore_errors=True)
        try:
            _rewrite(lock, f"instep pid {os.getpid()} on {socket.gethostname()}\n{scratch}\n")
            yield folder / scratch
        finally:
            with suppress(OSError):
                if holds_logs(folder) and not vouches_for_logs(folder):
                    _rewrite(lock, "instep was here\n")  # Nothing else says whose the logs are.
                else:
                    (folder / _LOCK).unlink()


def _lock(lock: IO[str], folder: Path) -> bool | None:
    """Whether no other job holds the folder. None where the file system cannot say, as on some Lustre."""
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EAGAIN, errno.EACCES):
            return False
        logger.warning("%s cannot be locked (%s). Run only one job in it.", folder, error.strerror)
        return None
    # A job that ended just now has unlinked the file that this one opened.
    return os.fstat(lock.fileno()).st_nlink > 0


def _rewrite(lock: IO[str], text: str) -> None:
    lock.truncate(0)
    lock.write(text)
    lock.flush()
