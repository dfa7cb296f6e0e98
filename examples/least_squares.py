"""Fit a line to rows that are spread over the ranks, with the watchdog and a profile.

instep run -n 2 --profile -- python examples/least_squares.py --slow-rank 1
"""

import argparse
import time

import numpy as np

import instep

parser = argparse.ArgumentParser()
parser.add_argument("--slow-rank", type=int, help="delay this rank's reads, to see the diagnosis find it")
args = parser.parse_args()

world = instep.init()
random = np.random.default_rng(world.rank)
weights = np.zeros(2)

for step in range(50):
    world.step = step
    with world.phase("read"):
        x = random.normal(size=1000)
        y = 2 * x - 1 + random.normal(scale=0.01, size=1000)
        if world.rank == args.slow_rank:
            time.sleep(0.03)
    with world.phase("compute"):
        error = weights[0] * x + weights[1] - y
        gradient = np.array([error @ x, error.sum()]) / len(x)
    weights -= 0.5 * world.allreduce(gradient, name="gradient", op="mean")

if world.rank == 0:
    print(f"slope {weights[0]:.2f}, intercept {weights[1]:.2f}")
