"""A rank's view of its job: named collectives, the watchdog, the thread budget and the phase clock.

Importing this loads neither torch nor NumPy.
"""

from instep._world.environment import Placement, placement
from instep._world.membership import current, failing_together, init, join
from instep._world.progress_log import progress
from instep._world.threads import thread_budget
from instep._world.world import World

__all__ = [
    "Placement",
    "World",
    "current",
    "failing_together",
    "init",
    "join",
    "placement",
    "progress",
    "thread_budget",
]
