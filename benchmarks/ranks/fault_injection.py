"""Training jobs in which one rank goes wrong at a chosen function call, or line of an unedited script."""

import ctypes
import json
import os
import runpy
import signal
import sys
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from types import FrameType

import numpy as np

import instep
from instep._ranks.world import current

PACKAGE = str(Path(instep.__file__).parent)
WORLD, LAUNCHER = str(Path(PACKAGE, "_ranks")), str(Path(PACKAGE, "_ranks/launch"))
SCRIPTS = {
    name: Path(__file__).parent / f"unedited/{name}_script.py" for name in ("ddp", "lightning", "horovod")
}

SIGNALS = ("SIGKILL", "SIGSTOP")
DEATHS = ("raise", "SIGKILL", "crash", "exit")
STALLS = ("SIGSTOP", "gil", "sleep", "spin")
MISMATCHES = ("name", "dtype", "shape")


class Injected(Exception):
    pass


@dataclass(frozen=True)
class Fault:
    """`rank` does `kind` at the `call`th call that instep makes in `stage`, or line of that script."""

    kind: str
    rank: int
    stage: str
    call: int
    record: Path  # Receives the time and the place, as the fault strikes.


def train(data: Path, settings: dict, fault: Fault | None, counting: bool) -> Counter:
    """Run on every rank. With `counting`, returns each stage's calls at which a fault could strike."""
    calls = Counter()

    def stage() -> str:
        if (world := current()) is None:
            return "connect"
        if world.step is None:
            return "finish" if calls["step", "code"] else "start-up"
        phase = world._clock._stack[-1]
        return phase if phase in ("checkpoint", "evaluate") else "step"

    def watch(frame: FrameType, event: str, _: object) -> None:
        file = frame.f_code.co_filename
        if event not in ("call", "c_call") or not file.startswith(PACKAGE):
            return
        place = stage(), "collective" if _inside_world(frame) else "code"
        calls[place] += 1
        if fault and fault.stage == place[0]:
            # A signal can land anywhere. A script's own mistakes cannot be inside instep's collectives.
            count = calls[fault.stage, "code"] + calls[fault.stage, "collective"] * (fault.kind in SIGNALS)
            if count > fault.call and (fault.kind in SIGNALS or place[1] == "code"):
                sys.setprofile(None)
                line = f"{Path(file).name}:{frame.f_lineno}"
                fault.record.write_text(json.dumps({"time": time.time(), "line": line}))
                go_wrong(fault.kind)

    if counting or (fault and fault.rank == int(os.environ["RANK"])):
        sys.setprofile(watch)
    try:
        instep.train(data, **settings)
    finally:
        sys.setprofile(None)
    return calls


def run_script(name: str, fault: Fault | None) -> int:
    """Run on every rank. Returns how many of the script's lines it ran."""
    import torch
    import torch.distributed as dist

    script, lines = str(SCRIPTS[name]), 0
    sys.path.insert(0, f"{PACKAGE}/compat/horovod/_alias")
    fault = fault if fault and fault.rank == int(os.environ["RANK"]) else None

    def stray_call() -> None:
        """With a name, a dtype or a shape that no other rank has at this point."""
        values = torch.ones(4001, dtype=torch.int32 if fault.kind == "dtype" else torch.float32)
        if name == "horovod":
            sys.modules["horovod.torch"].allreduce(values, name="stray" if fault.kind == "name" else "loss")
        else:
            dist.reduce(values, 0) if fault.kind == "name" else dist.all_reduce(values)

    def watch(frame: FrameType, event: str, _: object) -> object:
        nonlocal lines
        if frame.f_code.co_filename != script:
            return None
        lines += event == "line"
        connected = current() or dist.is_initialized()
        if fault and event == "line" and lines > fault.call and (connected or fault.kind not in MISMATCHES):
            sys.settrace(None)
            fault.record.write_text(json.dumps({"time": time.time(), "line": f"{name}:{frame.f_lineno}"}))
            stray_call() if fault.kind in MISMATCHES else go_wrong(fault.kind)
        return watch

    sys.settrace(watch)
    runpy.run_path(script, run_name="__main__")
    return lines


def _inside_world(frame: FrameType) -> bool:
    while frame and (file := frame.f_code.co_filename).startswith(PACKAGE):
        if file.startswith(WORLD) and not file.startswith(LAUNCHER):  # The launcher calls the whole job.
            return True
        frame = frame.f_back
    return False


def go_wrong(kind: str) -> None:
    if kind in SIGNALS:
        os.kill(os.getpid(), signal.Signals[kind])
    elif kind == "raise":
        raise Injected("as planned")
    elif kind == "crash":
        ctypes.string_at(0)
    elif kind == "exit":
        os._exit(0)
    elif kind == "gil":
        ctypes.PyDLL(None).system(b"exec sleep 600")
    elif kind == "sleep":
        time.sleep(600)
    elif kind == "spin":
        while True:
            pass
    else:
        world, reduce = current(), current().allreduce_
        changes = {
            "name": lambda x, name: reduce(x, "loss"),
            "dtype": lambda x, name: reduce(np.zeros(len(x), np.int32), name),
            "shape": lambda x, name: reduce(x[1:], name),
        }
        world.allreduce_ = changes[kind]
