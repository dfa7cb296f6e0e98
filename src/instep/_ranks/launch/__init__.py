"""Start ranks, watch them, gather their logs, and leave nothing behind."""

from instep._ranks.launch.here import run_here
from instep._ranks.launch.ranks import Ranks, launch

__all__ = ["Ranks", "launch", "run_here"]
