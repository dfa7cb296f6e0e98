"""Start ranks, watch them, gather their logs, and leave nothing behind."""

from instep._launch.here import run_here
from instep._launch.ranks import Ranks, launch, restart_count

__all__ = ["Ranks", "launch", "restart_count", "run_here"]
