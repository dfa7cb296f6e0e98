"""A rank's view of its job: named collectives, the watchdog, the thread budget and the phase clock.

Importing this loads neither torch nor NumPy.
"""

from instep._ranks.world.environment import Placement, placement
from instep._ranks.world.membership import current, failing_together, init, join
from instep._ranks.world.progress_log import progress
from instep._ranks.world.threads import thread_budget
from instep._ranks.world.world import World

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
