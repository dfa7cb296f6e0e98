"""A script in which one rank is slow in one phase: delayed_job.py RANK PHASE OUT

The delay is as long as the start-up was, so that it stands out on a busy machine too.
"""

import json
import os
import sys
import time
from importlib import import_module
from pathlib import Path

import instep
from tests.launch.processes import lag

STEPS = 5
late, slow_phase, out = int(sys.argv[1]), sys.argv[2], Path(sys.argv[3])
started = time.perf_counter()
import_module("torch")
rank = int(os.environ["RANK"])
lag(out.parent, rank, 2, late, seconds=0)  # A slower import must not make either rank late.
delay = max(1.0, time.perf_counter() - started) if rank == late else 0.0

time.sleep(delay * (slow_phase == "startup"))
world = instep.init()
for _ in range(STEPS):
    for phase in ("read", "compute"):
        with world.phase(phase):
            time.sleep(0.02 + delay / STEPS * (phase == slow_phase))
    world.barrier(name="step")
accounts = world.gather_values(world.account(), name="accounts")
if world.rank == 0:
    out.write_text(json.dumps(accounts))
