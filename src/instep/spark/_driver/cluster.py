"""The driver's session, and how many ranks its cluster can run at once."""

import time
from typing import Any

from pyspark.errors import PySparkRuntimeError
from pyspark.sql import SparkSession

from instep._base.errors import InputError

_SECONDS_FOR_FIRST_EXECUTOR = 60.0
_SECONDS_FOR_NEXT_EXECUTOR = 10.0


def classic_session(session: Any = None) -> Any:
    """This session, or the active one, unless it is of a kind that cannot be used."""
    try:
        session = session or SparkSession.active()
    except PySparkRuntimeError:
        raise InputError(
            "There is no Spark session. Start one with SparkSession.builder.getOrCreate()."
        ) from None
    if type(session).__module__.startswith("pyspark.sql.connect"):
        raise InputError(
            "This is a Spark Connect session, and instep.spark needs a classic one. Use spark-submit, "
            "or SparkSession.builder.master(...)."
        )
    return session


def rank_count(session: Any, asked: int | None, *, after_loss: bool = False) -> int:
    """`asked`, or the default parallelism. Spark itself would retry an oversized stage for ten minutes."""
    context = session.sparkContext
    local = context.master.partition("[")[0] == "local"
    if not local and context.getConf().get("spark.dynamicAllocation.enabled", "").lower() == "true":
        raise InputError(
            "Spark does not run barrier tasks under dynamic allocation. "
            "Set spark.dynamicAllocation.enabled=false, and spark.executor.instances."
        )
    slots = _slots(context) if local else _await_slots(context, asked or 1, after_loss)
    ranks = asked or max(1, min(slots, context.defaultParallelism))
    if ranks > slots:
        raise InputError(
            f"num_proc is {ranks}, and the cluster has {slots} task slots, but all ranks must run at once. "
            "Lower num_proc or spark.task.cpus, or add executors."
        )
    return ranks


def _slots(context: Any) -> int:
    """Spark has no public way to ask. `defaultParallelism` may be set to anything, and knows of no GPUs."""
    scala = context._jsc.sc()
    return scala.maxNumConcurrentTasks(scala.resourceProfileManager().defaultResourceProfile())


def _await_slots(context: Any, wanted: int, after_loss: bool) -> int:
    """Wait for as long as executors keep arriving. One that replaces a lost one takes as long as a first."""
    patience = _SECONDS_FOR_FIRST_EXECUTOR if after_loss else _SECONDS_FOR_NEXT_EXECUTOR
    known, deadline = 0, time.monotonic() + _SECONDS_FOR_FIRST_EXECUTOR
    while (slots := _slots(context)) < wanted and time.monotonic() < deadline:
        if slots > known:
            known, deadline = slots, time.monotonic() + patience
        time.sleep(0.1)
    return slots
