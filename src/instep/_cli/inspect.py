"""instep inspect: show what was read, and all that was filled, dropped or merged."""

import argparse
from typing import Any

from instep._base.errors import listing
from instep._base.files import to_json
from instep._cli.data_flags import add_data_flags, read_options

_MOST_COLUMNS = 24


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", nargs="+", metavar="DATA", help="files, folders or a glob")
    parser.add_argument("--json", action="store_true", help="print JSON, and nothing else, on stdout")
    add_data_flags(parser)


def main(args: argparse.Namespace) -> None:
    from instep._data import read

    # The summary shows the notes, so they need not be logged as well.
    found = read(args.data, read_options(args), log_notes=args.json).describe()
    print(to_json(found) if args.json else _summary(found))


def _summary(found: dict[str, Any]) -> str:
    def source(column: str | None) -> str:
        return f" (column {column})" if column else ""

    stretches = f", in {found['segments']:,} stretches" if found["segments"] > found["series"] else ""
    facts = {
        "kind": found["kind"],
        "series": f"{found['series']:,}: {listing(found['series_names'])}{source(found['series_column'])}",
        "rows": f"{found['rows']:,}{stretches}",
        "time": f"{found['start']} to {found['end']}, every {found['step']}{source(found['time_column'])}",
        "missing": f"{found['missing']:,} of {found['rows'] * len(found['columns']):,} values",
    }
    if graph := found["graph"]:
        facts["graph"] = f"{graph['nodes']} nodes, {graph['edges']} edges"
    lines = [f"{name:<9}{text}" for name, text in facts.items()]

    shown = found["columns"][:_MOST_COLUMNS]
    width = max(len(name) for name in ["column", *shown])
    lines += ["", f"{'column':<{width}}{'mean':>14}{'min':>14}{'max':>14}{'missing':>10}"]
    for name in shown:
        figures = "".join(f"{found[key][name]:>14.7g}" for key in ("mean", "min", "max"))
        lines.append(f"{name:<{width}}{figures}{found['missing_by_column'][name]:>10,}")
    if rest := len(found["columns"]) - len(shown):
        lines.append(f"and {rest} more; --json lists them all")
    return "\n".join([*lines, *([""] if found["notes"] else []), *found["notes"]])
