"""Start commands as a user would, and see what they leave behind."""

import os
import secrets
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent
INSTEP = [sys.executable, "-m", "instep"]
FAULTY = [sys.executable, str(Path(__file__).with_name("faulty.py"))]


def eventually(condition, seconds=150):
    deadline = time.monotonic() + seconds
    while not (value := condition()) and time.monotonic() < deadline:
        time.sleep(0.05)
    return value


def lag(folder, rank, size, late, seconds):
    """The rank `late` returns `seconds` after the last of the others, however unevenly they came here."""
    (folder / f"here-{rank}").touch()
    assert eventually(lambda: len(list(folder.glob("here-*"))) == size)
    time.sleep(seconds * (rank == late))


class Job:
    """A command whose descendants, however far they stray, can be found by a mark in their environment."""

    def __init__(self, command, folder, **variables):
        self.mark = secrets.token_hex(8)
        path = f"{BIN}{os.pathsep}{os.environ['PATH']}"
        imports = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        environment = (
            os.environ | {"PYTHON_JOB_MARK": self.mark, "PATH": path, "PYTHONPATH": imports} | variables
        )
        self._out, self._err = (folder / f"{self.mark}.{name}" for name in ("out", "err"))
        with self._out.open("w") as out, self._err.open("w") as err:
            self.process = subprocess.Popen(
                list(map(str, command)),
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                cwd=folder,
                env=environment,
            )

    @property
    def stdout(self):
        return self._out.read_text()

    @property
    def stderr(self):
        return self._err.read_text()

    def members(self):
        found = []
        for pid in psutil.pids():
            with suppress(OSError, psutil.Error):
                if self.mark.encode() in Path(f"/proc/{pid}/environ").read_bytes():
                    found.append(psutil.Process(pid))
        return found

    def await_output(self, text, count=1):
        assert eventually(lambda: (self.stdout + self.stderr).count(text) >= count), self.stdout + self.stderr

    def finish(self, expect=0):
        """`expect` is an exit code, or None for any failure. No process may remain."""
        try:
            code = self.process.wait(240)
            assert code == expect or (expect is None and code), f"exit {code}\n{self.stdout}\n{self.stderr}"
            assert eventually(lambda: not self.members(), 20), [p.cmdline() for p in self.members()]
        finally:
            self.kill()
        return self

    def kill(self):
        for member in self.members():
            with suppress(psutil.Error):
                member.kill()
        self.process.wait()
