"""Run one barrier stage from the driver, and turn however it fails into one error."""

import pickle
from collections import defaultdict
from typing import Any, TextIO

from py4j.protocol import Py4JJavaError
from pyspark.errors import PySparkException

from instep.spark._driver.log_receiver import LogReceiver
from instep.spark._executor.task import SCHEMA, Task
from instep.spark._failures import as_error, failure_in


def run_stage(frame: Any, task: Task, verbose: bool, stdout: TextIO | None) -> list[Any]:
    """Each rank's result. `frame` has one partition for each rank."""
    receiver = LogReceiver(task.token, verbose, stdout)
    stage = frame.mapInArrow(lambda batches: task(batches), SCHEMA, barrier=True)
    try:
        with receiver.watching(frame.sparkSession.sparkContext):
            rows = stage.collect()
    except (Py4JJavaError, PySparkException) as error:
        failure = receiver.failure or failure_in(str(error))
        if failure is None:  # Not a rank's: the query that makes the rows failed, or the job was cancelled.
            raise
        raise as_error(failure, task.logs) from None
    pieces = defaultdict(list)
    for rank, piece in rows:
        pieces[rank].append(piece)
    answers = [pickle.loads(b"".join(pieces[rank])) for rank in sorted(pieces)]
    for report, _ in answers:
        receiver.read(report)
    if receiver.failure:
        raise as_error(receiver.failure, task.logs)
    return [pickle.loads(value) for _, value in answers]
