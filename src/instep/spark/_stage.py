"""Run one barrier stage from the driver, and turn however it fails into one error."""

import json
import pickle
import re
from collections import defaultdict
from typing import Any, TextIO

from py4j.protocol import Py4JJavaError
from pyspark.errors import PySparkException

from instep._errors import InputError, InstepError, RankError
from instep.spark._mailbox import Mailbox
from instep.spark._task import FAILURE_MARK, SCHEMA, Task

# The shared loop and watchdog speak of the command line's flags.
_FLAGS = {
    "--stall-timeout": "stall_timeout",
    " (--lr)": "",
    "run again with --resume": "fit again with the same run_id",
    "another --out": "another store",
}


def run_stage(frame: Any, task: Task, verbose: bool, stdout: TextIO | None) -> list[Any]:
    """Each rank's result. `frame` has one partition for each rank."""
    mailbox = Mailbox(task.token, verbose, stdout)
    stage = frame.mapInArrow(lambda batches: task(batches), SCHEMA, barrier=True)
    try:
        with mailbox.watching(frame.sparkSession.sparkContext):
            rows = stage.collect()
    except (Py4JJavaError, PySparkException) as error:
        failure = mailbox.failure or _failure_in(str(error))
        if failure is None:  # Not a rank's: the query that makes the rows failed, or the job was cancelled.
            raise
        raise _as_error(failure, task) from None
    pieces = defaultdict(list)
    for rank, piece in rows:
        pieces[rank].append(piece)
    answers = [pickle.loads(b"".join(pieces[rank])) for rank in sorted(pieces)]
    for letter, _ in answers:
        mailbox.read(letter)
    if mailbox.failure:
        raise _as_error(mailbox.failure, task)
    return [pickle.loads(value) for _, value in answers]


def _failure_in(text: str) -> dict[str, Any] | None:
    """What Spark's own report of a failed barrier stage tells."""
    if marked := re.search(FAILURE_MARK + r"(\{.*\})", text):
        return json.loads(marked[1])
    if not (task := re.search(r"ResultTask\(\d+, (\d+)\) from barrier stage.*\n((?s:.*))", text)):
        return None
    rank, reason = int(task[1]), re.split(r"\n\s+at ", task[2])[0].strip()
    failure = {"format": 1, "ranks": [rank], "collective": None}
    if "Traceback (most recent call last)" in reason and "KeyboardInterrupt" not in reason:
        message = (
            f"rank {rank} could not start: {reason.splitlines()[-1]}\n"
            "Every executor needs the driver's Python version and packages, with instep among them."
        )
        return failure | {
            "kind": "error",
            "cause": "error",
            "message": message,
            "stacks": {str(rank): reason},
        }
    message = (
        f"rank {rank} was lost. Spark says: {reason.partition(chr(10))[0]}\n"
        "If it ran out of memory, raise spark.executor.memoryOverhead. With a store, a fit resumes by itself."
    )
    return failure | {"kind": "killed", "cause": "lost", "message": message, "stacks": {}}


def _as_error(failure: dict[str, Any], task: Task) -> InstepError:
    message = failure["message"]
    for flag, words in _FLAGS.items():
        message = message.replace(flag, words)
    if failure.get("cause") == "input":
        return InputError(message)
    if "Logs: " not in message:
        place = f"{task.logs}, and the" if task.logs else "the"
        message += f"\nLogs: {place} executors' stderr (Spark UI, Executors; in local mode, this process's)."
    for rank in failure["ranks"][:1]:
        if stack := failure["stacks"].get(str(rank)):
            # Of a stalled rank's threads, the main one comes last.
            main = re.split(r"^(?:Current thread|Thread) 0x\w+ ", stack, flags=re.MULTILINE)[-1]
            message += f"\n\nRank {rank}:\n{main.rstrip()}"
    return RankError(message, failure)
