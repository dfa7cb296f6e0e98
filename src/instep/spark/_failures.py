"""A failure's way from a rank, or from Spark's report of a lost one, to the error that the driver raises."""

import json
import os
import re
import socket
from typing import Any

from instep._base.errors import InputError, InstepError, RankError
from instep._ranks.watchdog.client import error_fields
from instep._ranks.watchdog.failure import describe
from instep._ranks.watchdog.judge import Verdict, raised
from instep._ranks.watchdog.status import Status

_MARK = "instep stops the stage: "
_FAILED_TASK = re.compile(r"ResultTask\(\d+, (\d+)\) (?:from barrier stage|finished unsucc).*\n((?s:.*))")
# The shared loop and watchdog speak of a training run's settings. A test holds these to their wording.
REWORDED = {
    "Resume it with": "Fit again with",
    "resume the run": "fit again with the same run_id",
    "another `out`": "another store",
    "choose `device='cpu'`": "set use_gpu=False",
    "lower `ranks` or `threads`": "lower num_proc or spark.task.cpus",
    "lower `threads`": "lower spark.task.cpus",
}


def failure_of(error: Exception, rank: int) -> dict[str, Any]:
    """The watchdog's verdict. A rank that is alone has no watchdog, and judges itself."""
    if failure := getattr(error, "failure", None):
        return failure
    status = Status(rank, socket.gethostname(), os.getpid(), error=error_fields(error))
    return describe(raised(status), {}, None)


def marked(failure: dict[str, Any]) -> str:
    """One line that `failure_in` finds again in Spark's report."""
    at_fault = {rank: stack for rank, stack in failure["stacks"].items() if int(rank) in failure["ranks"]}
    return _MARK + json.dumps(failure | {"stacks": at_fault})


def failure_in(text: str) -> dict[str, Any] | None:
    """What Spark's own report of a failed barrier stage tells."""
    if line := re.search(_MARK + r"(\{.*\})", text):
        return json.loads(line[1])
    if not (task := _FAILED_TASK.search(text)):
        return None
    rank, reason = int(task[1]), re.split(r"\n\s+at ", task[2])[0].strip()
    if "Traceback (most recent call last)" in reason and "KeyboardInterrupt" not in reason:
        headline = f"rank {rank} could not start: {reason.splitlines()[-1]}"
        advice = "Every executor needs the driver's Python version and packages, with instep among them."
        error: dict[str, Any] = {"traceback": reason, "frames": []}
        return describe(Verdict("error", "raised", [rank], headline, advice=advice, error=error), {}, None)
    headline = f"rank {rank} was lost. Spark says: {reason.partition(chr(10))[0]}"
    advice = (
        "If it ran out of memory, raise spark.executor.memoryOverhead. With a store, a fit resumes by itself."
    )
    return describe(Verdict("killed", "lost", [rank], headline, advice=advice), {}, None)


def reworded(message: str) -> str:
    for phrase, words in REWORDED.items():
        message = message.replace(phrase, words)
    return message


def as_error(failure: dict[str, Any], logs: str | None) -> InstepError:
    message = reworded(failure["message"])
    failure = failure | {"message": message}
    if failure.get("cause") == "input":
        return InputError(message)
    if "Logs: " not in message:
        place = f"{logs}, and the" if logs else "the"
        message += f"\nLogs: {place} executors' stderr (Spark UI, Executors; in local mode, this process's)."
    for rank in failure["ranks"][:1]:
        if stack := failure["stacks"].get(str(rank)):
            # Of a stalled rank's threads, the main one comes last.
            main = re.split(r"^(?:Current thread|Thread) 0x\w+ ", stack, flags=re.MULTILINE)[-1]
            message += f"\n\nRank {rank}:\n{main.rstrip()}"
    return RankError(message, failure)
