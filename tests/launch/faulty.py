"""A job in which one rank goes wrong: python faulty.py FAULT [RANK [BACKEND]]."""

import ctypes
import os
import signal
import sys
import time

import numpy as np

import instep


def go_wrong(fault, world):
    if fault == "raise":
        raise ValueError("no such label")
    if fault == "refuse":
        raise instep.InputError("a.csv has no rows.")
    if fault in ("SIGKILL", "SIGTERM", "SIGSTOP"):
        os.kill(os.getpid(), getattr(signal, fault))
    if fault == "crash":
        ctypes.string_at(0)
    if fault == "exit":
        sys.exit(0)
    if fault == "status":
        sys.exit("out of cheese")
    if fault == "sleep":
        time.sleep(600)
    if fault == "gil":
        ctypes.PyDLL(None).system(b"exec sleep 600")
    if fault == "name":
        world.allreduce(np.ones(4), name="loss")
    if fault == "shape":
        world.allreduce(np.ones(400), name="gradients")
    if fault == "dtype":
        world.allreduce(np.ones(4, np.float32), name="gradients")
    if fault == "barrier":
        world.barrier(name="gradients")
    if fault == "spin":
        while True:
            pass


STALLS = ("sleep", "gil", "spin", "SIGSTOP")


def job(fault, culprit=1, backend="auto"):
    world = instep.init(backend=backend)
    print(f"rank {world.rank} of {world.size} has pid {os.getpid()}", flush=True)
    for step in range(5):
        world.step = step
        if step == 3 and fault in STALLS:  # Only now, as a busy machine may be slow to start the ranks.
            instep.init(stall_timeout=1)
        if (step, world.rank) == (3, int(culprit)):
            go_wrong(fault, world)
        world.allreduce(np.ones(4), name="gradients")
    world.barrier()


if __name__ == "__main__":
    job(*sys.argv[1:])
