"""The page of `instep modes`: damping, shapes, the fit against the record, and damping over time."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from instep._base.errors import InputError, listing
from instep._base.spelling import setting
from instep._report.page import Cell, Line, Page, Tile, Tone
from instep._runs import check_replaceable

WEAK_DAMPING = 0.05  # grid operators commonly ask for more than this
_MODES_DRAWN = 4
Mode = Mapping[str, Any]


def check_place(path: Path) -> None:
    """An earlier page may be replaced, and nothing else."""
    if path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"{setting('report')} is {path}. Give a name that ends in .html.")
    check_replaceable(path, "report")


def verdict(mode: Mode) -> str:
    """What an operator should know of the damping, if anything."""
    damping, error = mode["damping_ratio"], mode["damping_ratio_error"]
    if damping < -max(2 * error, 1e-3):
        return "growing"
    if damping < 1e-3 + min(2 * error, 5e-3):
        return "sustained: forced?"
    return "weakly damped" if damping < WEAK_DAMPING else ""


def sides(mode: Mode, most: int = 3) -> str:
    """The columns that swing widest, against those that swing the other way.

    They are of one kind of signal: the one whose weaker side shows the mode best.
    """
    shape = mode["shape"]
    pairs = []
    for names in _kinds(list(shape)).values():
        ranked = sorted(names, key=lambda name: -shape[name]["amplitude"])
        widest = shape[ranked[0]]
        clear = [name for name in ranked if shape[name]["amplitude"] >= 0.2 * widest["amplitude"]]
        turns = {name: math.radians(shape[name]["phase_degrees"] - widest["phase_degrees"]) for name in clear}
        along = [name for name in clear if math.cos(turns[name]) > 0][:most]
        against = [name for name in clear if math.cos(turns[name]) < -0.5][:most]
        strengths = [max((shape[name]["share"] for name in side), default=0) for side in (along, against)]
        pairs.append((sorted(strengths), along, against))
    _, along, against = max(pairs)
    return ", ".join(along) + (f" against {', '.join(against)}" if against else "")


def _kinds(columns: Sequence[str]) -> dict[str, list[str]]:
    """f_12 and f_40 are one signal at two places, and so share a unit."""
    kinds: dict[str, list[str]] = {}
    for name in columns:
        kinds.setdefault(name.rpartition("_")[0], []).append(name)
    return kinds if len(kinds) <= min(10, len(columns) // 2) else {"": list(columns)}


def with_error(value: float, error: float) -> str:
    """To the error's second digit, but no further than the value's sixth."""
    places = 1 - math.floor(math.log10(max(error, abs(value) * 1e-4, 1e-300)))
    if places > 9:
        return f"{value:.4g} \N{PLUS-MINUS SIGN} {error:.1g}"
    return f"{value:.{max(places, 0)}f} \N{PLUS-MINUS SIGN} {error:.{max(places, 0)}f}"


def figures(mode: Mode) -> list[str]:
    return [
        with_error(mode["frequency_hz"], mode["frequency_hz_error"]),
        f"{100 * mode['damping_ratio']:.2f} \N{PLUS-MINUS SIGN} {100 * mode['damping_ratio_error']:.2f}%",
        f"{100 * mode['energy']:.3g}%",
    ]


def followed(mode: Mode, windows: Sequence[Mapping[str, Any]], others: Sequence[Mode]) -> list[Mode | None]:
    """The same mode in each window: the nearest within a tenth, unless that is nearer to another."""

    def nearest(modes: Sequence[Mode], to: Mode) -> Mode:
        return min(modes, key=lambda other: abs(other["frequency_hz"] - to["frequency_hz"]))

    found = [nearest(window["modes"], mode) if window["modes"] else None for window in windows]
    return [
        own
        if own and abs(own["frequency_hz"] / mode["frequency_hz"] - 1) < 0.1 and nearest(others, own) is mode
        else None
        for own in found
    ]


def write_modes_report(result: Mapping[str, Any], traces: Sequence[Mapping[str, Any]], out: Path) -> None:
    modes, (low, high) = result["modes"], result["band_hz"]
    page = Page("Modes", f"{result['source']} \N{MIDDLE DOT} {low:.3g} to {high:.3g} Hz")
    if modes:
        _add_damping(page, modes)
    else:
        page.notice("No oscillation stands out from the noise.")
    if result["windows"] and modes:
        _add_windows(page, modes, result["windows"])
    if modes:
        _add_shapes(page, modes[:_MODES_DRAWN])
        _add_fit(page, traces, result["method"])
    page.heading("Record")
    for note in result["notes"]:
        page.text(note)
    page.text("The stretches that were used. A quiet start is left out, and an event begins a new stretch.")
    page.table(["Series", "Start", "End"], (list(stretch.values()) for stretch in result["stretches"][:500]))
    page.write(out)


def _tone(mode: Mode) -> Tone:
    return "warn" if verdict(mode) == "weakly damped" else "bad" if verdict(mode) else ""


def _name(mode: Mode) -> str:
    return f"{mode['frequency_hz']:.3g} Hz"


def _add_damping(page: Page, modes: Sequence[Mode]) -> None:
    weakest = min(modes, key=lambda mode: mode["damping_ratio"])
    page.tiles(
        [
            Tile("Modes", str(len(modes)), listing(map(_name, modes), 3)),
            Tile("Strongest", _name(modes[0]), f"{modes[0]['damping_ratio']:.1%} damping", _tone(modes[0])),
            Tile("Least damped", _name(weakest), f"{weakest['damping_ratio']:.1%} damping", _tone(weakest)),
        ]
    )
    page.heading("Damping")
    hertz, damping = [m["frequency_hz"] for m in modes], [100 * m["damping_ratio"] for m in modes]
    across: list[float] = []
    up: list[float | None] = []
    for x, y, mode in zip(hertz, damping, modes, strict=True):
        error = 100 * mode["damping_ratio_error"]
        across += [x, x, x]
        up += [y - error, y + error, None]
    edges = [0.9 * min(hertz), 1.05 * max(hertz)]
    lines = [
        Line("5%", edges, [100 * WEAK_DAMPING] * 2, "dashed", "grey"),
        Line("90% error bar", across, up, "bars", 0),
        Line("mode", hertz, damping, "points", 0),
    ]
    page.lines("Damping by frequency", lines, x_label="Hz", y_label="damping, %", from_zero=True)
    keys = ("frequency_hz", "damping_ratio", "energy")
    page.table(
        ["Frequency (Hz)", "Damping", "Energy", "Swings", "Note"],
        (
            [
                *(Cell(text, mode[key]) for text, key in zip(figures(mode), keys, strict=True)),
                sides(mode),
                Cell(verdict(mode), tone=_tone(mode)),
            ]
            for mode in modes
        ),
    )


def _add_windows(page: Page, modes: Sequence[Mode], windows: Sequence[Mapping[str, Any]]) -> None:
    page.heading("Over time")
    lines = []
    for colour, mode in enumerate(modes[:_MODES_DRAWN]):
        found = followed(mode, windows, modes)
        held = [(place, own) for place, own in enumerate(found) if own]
        outline = [(place, own, -1) for place, own in held] + [(place, own, 1) for place, own in held[::-1]]
        edges = [100 * (own["damping_ratio"] + side * own["damping_ratio_error"]) for _, own, side in outline]
        lines.append(Line(f"{_name(mode)}, 90%", [place for place, *_ in outline], edges, "band", colour))
        values = [100 * own["damping_ratio"] if own else None for own in found]
        lines.append(Line(_name(mode), range(len(found)), values, colour=colour))
    several = len({window["series"] for window in windows}) > 1
    labels = [f"{window['series']} " * several + window["end"] for window in windows]
    page.lines(
        "Damping in a sliding window",
        lines,
        x_label="end of the window",
        y_label="damping, %",
        from_zero=True,
        labels=labels,
    )


def _add_shapes(page: Page, modes: Sequence[Mode]) -> None:
    page.heading("Shapes")
    page.text(
        "Columns above zero swing against those below it. The widest swing of each kind of signal is 1."
    )
    with page.side_by_side():
        for mode in modes:
            shape, names = mode["shape"], list(mode["shape"])
            places, lines = {name: place for place, name in enumerate(names)}, []
            for kind, own in _kinds(names).items():
                swings = [(shape[name]["amplitude"], shape[name]["phase_degrees"]) for name in own]
                widest, phase = max(swings)
                signed = [
                    size / (widest or 1) * math.cos(math.radians(turn - phase)) for size, turn in swings
                ]
                lines.append(Line(kind or "swing", [places[name] for name in own], signed, "points"))
            page.lines(f"{_name(mode)}: {sides(mode, 2)}", lines, y_label="swing", labels=names)


def _add_fit(page: Page, traces: Sequence[Mapping[str, Any]], method: str) -> None:
    page.heading("Fit")
    page.text(
        "The fit is the sum of the damped waves, from one start."
        if method == "ring-down"
        else "The fit is what the modes foretold for each moment, from a short while before it."
    )
    with page.side_by_side():
        for trace in traces:
            rows = range(len(trace["times"]))
            lines = [
                Line("record", rows, trace["record"], colour="grey"),
                Line("fit", rows, trace["fit"], colour=0),
            ]
            title = f"{trace['column']} of {trace['series']}"
            page.lines(title, lines, y_label="less its mean", labels=trace["times"])
