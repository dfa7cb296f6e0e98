"""Keeping the ranks in step without charging the barrier's own latency to the storage."""

from statistics import fmean, median
from time import perf_counter
from typing import NamedTuple

from instep._ranks.world import World
from instep._storage.emulation.accelerator import Accelerator

_BARRIER_TRIALS = 15
_FLOOR_STEPS = 30
_LONGEST_TRIAL_SECONDS = 0.0035


class Pace(NamedTuple):
    barrier_seconds: float = 0.0  # when all ranks come at once
    overhead_seconds: float = 0.0  # what a step still costs beyond its step time, when nothing is read


def take_step(
    world: World, accelerator: Accelerator, barrier_seconds: float, phase: str = "compute"
) -> float:
    """Call with the batch in hand. Returns the time spent in the barrier.

    A step ends one step time after the last rank has its batch, whether the ranks meet before or after they
    compute. Meeting before lets the barrier's latency overlap the step, as a real job's reduction does.
    Waiting for a late rank overlaps nothing.
    """
    arrived = perf_counter()
    world.barrier(name="step")
    waited = perf_counter() - arrived
    with world.phase(phase):
        accelerator.compute(already=min(waited, barrier_seconds))
    return waited


def calibrate(world: World, step_seconds: float) -> Pace:
    if not step_seconds:
        return Pace()
    sleep = min(step_seconds, _LONGEST_TRIAL_SECONDS)
    accelerator = Accelerator(sleep)
    waits = [take_step(world, accelerator, 0.0, "calibrate") for _ in range(_BARRIER_TRIALS)]
    barrier_seconds = min(median(waits), sleep / 4)
    lengths = []
    for _ in range(_FLOOR_STEPS):
        began = perf_counter()
        take_step(world, accelerator, barrier_seconds, "calibrate")
        lengths.append(perf_counter() - began)
    # In so few steps, one hiccup would pass for a cost of every step.
    return Pace(barrier_seconds, max(0.0, fmean(sorted(lengths)[2:-2]) - sleep))
