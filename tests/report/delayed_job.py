"""A script in which one rank is slow in one phase: delayed_job.py RANK PHASE SECONDS OUT"""

import json
import os
import sys
import time
from pathlib import Path

import instep

STEPS = 5
late, slow_phase, seconds, out = int(sys.argv[1]), sys.argv[2], float(sys.argv[3]), Path(sys.argv[4])

if slow_phase == "startup" and int(os.environ["RANK"]) == late:
    time.sleep(seconds)
world = instep.init()
for _ in range(STEPS):
    for phase in ("read", "compute"):
        with world.phase(phase):
            time.sleep(0.02 + (seconds / STEPS if (world.rank, phase) == (late, slow_phase) else 0))
    world.barrier(name="step")
accounts = world.gather_values(world.account(), name="accounts")
if world.rank == 0:
    out.write_text(json.dumps(accounts))
