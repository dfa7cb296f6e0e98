"""The ranks' traces as one timeline for Perfetto."""

import json
import logging
import re
from math import inf
from pathlib import Path
from typing import Any

from instep._base.files import replacing

logger = logging.getLogger(__name__)

# The summary has the first line to itself, so that a report need not parse the events.
_FIRST_LINE = '{"otherData":'
_LONGEST_SUMMARY = 1 << 22


def merge_traces(folder: Path, out: Path) -> int:
    """Join `folder`/rank-N.json into `out`, a process for each rank, and return how many ranks it holds.

    One rank's events are in memory at a time. A rank whose file cannot be read is left out, with a warning;
    with no rank at all, nothing is written.
    """
    named = ((re.fullmatch(r"rank-(\d+)\.json", path.name), path) for path in Path(folder).glob("*.json"))
    paths = dict(sorted((int(match[1]), path) for match, path in named if match))
    starts, accounts, dropped = {}, [], 0
    operators: dict[str, dict[str, Any]] = {}
    for rank, path in paths.items():
        try:
            trace = json.loads(path.read_bytes())
            starts[rank] = min(
                (event["ts"] for event in trace["traceEvents"] if _is_timed(event)), default=inf
            )
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            logger.warning("The trace leaves out rank %d, because %s cannot be read: %s", rank, path, error)
            continue
        accounts += [trace["account"]] if "account" in trace else []
        dropped += trace.get("dropped_spans", 0)
        for operator in trace.get("operators", []):
            total = operators.setdefault(operator["name"], operator | {"calls": 0, "seconds": 0.0})
            total["calls"] += operator["calls"]
            total["seconds"] += operator["seconds"]
    if not starts:
        return 0
    slowest = sorted(operators.values(), key=lambda operator: -operator["seconds"])
    summary = {"format": 1, "ranks": list(starts), "dropped_spans": dropped, "operators": slowest}
    summary["accounts"] = accounts
    with replacing(Path(out)) as scratch, scratch.open("w", encoding="utf-8") as file:
        file.write(f'{_FIRST_LINE}{json.dumps(summary)},\n"displayTimeUnit":"ms","traceEvents":[')
        for index, rank in enumerate(starts):
            events = json.loads(paths[rank].read_bytes())["traceEvents"]
            events = _on_shared_timeline(events, rank, min(starts.values()))
            file.write("," * bool(index) + json.dumps(events, separators=(",", ":"))[1:-1])
        file.write("]}\n")
    return len(starts)


def trace_summary(path: Path) -> dict[str, Any]:
    """`otherData` of a merged trace, or nothing if there is no such trace at `path`."""
    try:
        with path.open(encoding="utf-8") as file:
            line = file.readline(_LONGEST_SUMMARY)
        if not line.startswith(_FIRST_LINE):
            return {}
        return dict(json.loads(line.removeprefix(_FIRST_LINE).removesuffix(",\n")))
    except (OSError, ValueError, TypeError):
        return {}


def _is_timed(event: dict[str, Any]) -> bool:
    return event.get("ph") != "M" and "ts" in event


def _on_shared_timeline(events: list[dict[str, Any]], rank: int, origin: float) -> list[dict[str, Any]]:
    present = {event.get("name") for event in events if event.get("ph") == "M"}
    labels = {"process_name": {"name": f"rank {rank}"}, "process_sort_index": {"sort_index": rank}}
    events += [
        {"ph": "M", "name": name, "args": args} for name, args in labels.items() if name not in present
    ]
    for event in events:
        event["pid"] = rank
        if _is_timed(event):
            event["ts"] = round(event["ts"] - origin, 3)
    return events
