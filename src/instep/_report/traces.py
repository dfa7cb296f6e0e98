"""The ranks' traces as one timeline for Perfetto."""

import json
import logging
import re
from pathlib import Path
from typing import Any

from instep._files import replacing

log = logging.getLogger(__name__)


def merge_traces(folder: Path, out: Path) -> int:
    """Join `folder`/rank-N.json into `out`, a process for each rank, and return how many ranks it holds.

    One rank's events are in memory at a time. A rank that died while writing is left out, with a warning;
    with no rank at all, nothing is written.
    """
    named = (
        (re.fullmatch(r"rank-(\d+)\.json", path.name), path) for path in Path(folder).glob("rank-*.json")
    )
    paths = dict(sorted((int(match[1]), path) for match, path in named if match))
    starts = {}
    for rank, path in paths.items():
        try:
            starts[rank] = min(event["ts"] for event in _events(path) if _is_timed(event))
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            log.warning("The trace leaves out rank %d, because %s cannot be read: %s", rank, path, error)
    if not starts:
        return 0
    origin = min(starts.values())
    with replacing(Path(out)) as scratch, scratch.open("w", encoding="utf-8") as file:
        about = {"format": 1, "ranks": list(starts), "origin_us": origin}
        file.write(f'{{"displayTimeUnit":"ms","otherData":{json.dumps(about)},"traceEvents":[')
        for index, rank in enumerate(starts):
            events = _on_shared_timeline(_events(paths[rank]), rank, origin)
            file.write("," * bool(index) + json.dumps(events, separators=(",", ":"))[1:-1])
        file.write("]}\n")
    return len(starts)


def _events(path: Path) -> list[dict[str, Any]]:
    document = json.loads(path.read_bytes())
    return document if isinstance(document, list) else document["traceEvents"]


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
