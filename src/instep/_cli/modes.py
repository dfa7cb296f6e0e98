"""instep modes"""

import argparse
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from instep._base.files import to_json
from instep._cli.data_flags import add_data_flags, read_options

_MOST_LISTED = 20
_MOST_FOLLOWED = 4


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", nargs="+", metavar="DATA", help="files, folders or a glob")
    parser.add_argument("--band", metavar="LOW,HIGH", help="list only these frequencies, in hertz")
    parser.add_argument("--window", metavar="SPAN", help="also follow the modes in a window, such as 5min")
    parser.add_argument("--every", metavar="SPAN", help="how far the window slides (half of it)")
    parser.add_argument("--report", metavar="FILE", help="write a page with the damping, shapes and fit")
    parser.add_argument("--json", action="store_true", help="print JSON, and nothing else, on stdout")
    add_data_flags(parser)


def main(args: argparse.Namespace) -> None:
    from instep._dynamics.modes import modes
    from instep._ranks.world import current

    asked = {name: getattr(args, name) for name in ("band", "window", "every", "report")}
    result = modes(args.data, **asked, **asdict(read_options(args)))
    if (world := current()) and world.rank:
        return
    print(to_json(result) if args.json else _summary(result))
    if args.report and not args.json:
        print(f"\nWrote {args.report}")


def _summary(result: Mapping[str, Any]) -> str:
    from instep._report.modes import figures, followed, sides, verdict

    found, (low, high) = result["modes"], result["band_hz"]
    if not found:
        return f"No mode between {low:.3g} and {high:.3g} Hz stands out from the noise."
    rows = [[*figures(mode), sides(mode), verdict(mode)] for mode in found[:_MOST_LISTED]]
    lines = [
        f"Modes between {low:.3g} and {high:.3g} Hz, strongest first, with 90% error bars:",
        "",
        *_table([["frequency, Hz", "damping", "energy", "swings", ""], *rows]),
    ]
    if rest := len(found) - len(rows):
        lines.append(f"and {rest} more; --json lists them all")
    if windows := result["windows"]:
        strongest = found[:_MOST_FOLLOWED]
        tracks = [[figures(own)[1] if own else "-" for own in followed(m, windows, found)] for m in strongest]
        header = ["series", "window ends", *(f"{mode['frequency_hz']:.3g} Hz" for mode in strongest)]
        rows = [[own["series"], own["end"], *cells] for own, *cells in zip(windows, *tracks, strict=True)]
        lines += ["", "Damping over time:", "", *_table([header, *rows])]
    return "\n".join(lines)


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["   ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
