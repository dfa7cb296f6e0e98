"""Loaded by each Python that `instep run` starts, so that any script gives its stack, error and collectives.

That Python may be an old one without instep, so this stands alone. The files are those of watchdog/client.py.
"""

import os
import sys


def _arm(folder: str, rank: str) -> None:
    import faulthandler
    import signal

    def write(name: str, text: str) -> None:
        descriptor = os.open(f"{folder}/{name}-{rank}", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
        os.write(descriptor, text.encode())
        os.close(descriptor)

    stacks = os.open(f"{folder}/stack-{rank}", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    faulthandler.enable(stacks)
    faulthandler.register(signal.SIGURG, stacks)
    pid, previous = os.getpid(), sys.excepthook
    write("pid", str(pid))

    def report(kind: type, error: BaseException, trace: object) -> None:
        import json
        import time
        import traceback

        now, frames = time.time(), traceback.extract_tb(error.__traceback__)
        previous(type(error), error, error.__traceback__)
        if os.getpid() == pid and not os.access(f"{folder}/error-{rank}", os.F_OK):
            document = {
                "type": kind.__name__,
                "text": str(error),
                "traceback": "".join(traceback.format_exception(type(error), error, error.__traceback__)),
                "frames": [[frame.filename, frame.lineno, frame.name] for frame in frames],
                "time": now,
                "pid": pid,
            }
            write("error", json.dumps(document))

    sys.excepthook = report


def _record_collectives(folder: str, rank: str, size: str) -> None:
    import importlib.util

    path = f"{__file__.rsplit(os.sep, 3)[0]}/watchdog/torch_distributed/in_rank/__init__.py"
    spec = importlib.util.spec_from_file_location("instep_in_rank", path)
    if spec and spec.loader and sys.version_info >= (3, 8):
        package = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(package)
        package.install(folder, int(rank), int(size))


def _step_aside() -> None:
    """Leave the path as it was, for this process and its children, and load the site's own hook."""
    here = __file__.rpartition(os.sep)[0]
    sys.path[:] = [entry for entry in sys.path if entry != here]
    rest = [entry for entry in os.environ.pop("PYTHONPATH", "").split(os.pathsep) if entry != here]
    if rest:
        os.environ["PYTHONPATH"] = os.pathsep.join(rest)
    this = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError:
        sys.modules["sitecustomize"] = this


if __name__ == "sitecustomize":
    if os.access(os.environ.get("INSTEP_STATUS_FOLDER", ""), os.W_OK):
        _arm(os.environ["INSTEP_STATUS_FOLDER"], os.environ["INSTEP_RANK"])
        _record_collectives(*(os.environ[f"INSTEP_{name}"] for name in ("STATUS_FOLDER", "RANK", "SIZE")))
    _step_aside()
