"""Headings, text, tables and charts, written as one HTML file that needs no network.

Every string is shown as text. Charts travel as JSON and are drawn by the scripts in `assets`.
"""

import base64
import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from html import escape
from importlib.resources import files
from pathlib import Path
from typing import Any, Literal

from instep._base.files import write_text, writing
from instep._report.units import ABSENT, is_number, number

Tone = Literal["", "good", "warn", "bad", "info"]
SCRIPTS = ("draw.js", "lines.js", "bars.js", "maps.js", "page.js")
MOST_ROWS_UNSCROLLED = 16


@dataclass(frozen=True)
class Line:
    """One curve. None in `y` is a gap. Lines with the same `colour` (a small number) belong together."""

    name: str
    x: Sequence[float]
    y: Sequence[float | None]
    style: Literal["solid", "dashed", "points", "bars", "band"] = "solid"
    colour: int | Literal["grey"] | None = None


@dataclass(frozen=True)
class Tile:
    """A headline figure."""

    label: str
    value: str
    note: str = ""
    tone: Tone = ""


@dataclass(frozen=True)
class Cell:
    """A table cell that shows `text` and sorts by `value`."""

    text: str
    value: float | None = None
    tone: Tone = ""


@dataclass(frozen=True)
class Map:
    """A value for each cell, in rows from north to south. None is left blank."""

    name: str
    rows: Sequence[Sequence[float | None]]


class Page:
    def __init__(self, title: str, subtitle: str = "") -> None:
        self._title = title
        self._subtitle = subtitle
        self._headings: list[str] = []
        self._body: list[str] = []
        self._charts: list[dict[str, Any]] = []

    def heading(self, text: str) -> None:
        """Start a section, which the page's menu links to."""
        self._headings.append(text)
        self._body.append(f'</section><section id="part-{len(self._headings)}"><h2>{escape(text)}</h2>')

    def interlude(self) -> None:
        """End the section. What follows stands on the page itself, as the top does."""
        self._body.append('</section><section class="lead">')

    def subheading(self, text: str) -> None:
        self._body.append(f"<h3>{escape(text)}</h3>")

    def text(self, text: str) -> None:
        self._body.append(f"<p>{escape(text)}</p>")

    def code(self, text: str) -> None:
        self._body.append(f'<pre tabindex="0">{escape(text)}</pre>')

    def notice(
        self, title: str, sentences: Iterable[str] = (), tone: Tone = "info", closing: str = ""
    ) -> None:
        last = f"<p>{escape(closing)}</p>" if closing else ""
        points = "".join(f"<li>{escape(sentence)}</li>" for sentence in sentences)
        self._body.append(
            f'<div class="notice {tone}"><strong>{escape(title)}</strong>'
            f"{f'<ul>{points}</ul>' if points else ''}{last}</div>"
        )

    def tiles(self, tiles: Iterable[Tile]) -> None:
        inner = "".join(
            f'<div class="tile"><span>{escape(tile.label)}</span><b>{escape(tile.value)}</b>'
            f'<small class="{tile.tone}">{escape(tile.note)}</small></div>'
            for tile in tiles
        )
        if inner:
            self._body.append(f'<div class="tiles">{inner}</div>')

    def facts(self, facts: Mapping[str, object]) -> None:
        """Names and their values, in as many columns as fit."""
        inner = "".join(
            f"<div><dt>{escape(name)}</dt><dd>{escape(_as_cell(value).text)}</dd></div>"
            for name, value in facts.items()
        )
        self._body.append(f"<dl>{inner}</dl>")

    def table(self, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
        """A table that sorts on a click. Cells are text, numbers, None or `Cell`s."""
        cells = [[_as_cell(value) for value in row] for row in rows]
        align = [
            "figure" if any(row[column].value is not None for row in cells) else ""
            for column in range(len(header))
        ]
        head = "".join(
            f'<th scope="col" class="{side}"><button type="button">{escape(name)}</button></th>'
            for name, side in zip(header, align, strict=True)
        )
        body = "".join(
            f"<tr>{''.join(_cell_html(cell, side) for cell, side in zip(row, align, strict=True))}</tr>"
            for row in cells
        )
        is_long = len(cells) > MOST_ROWS_UNSCROLLED
        self._body.append(
            f'<div class="table{" long" * is_long}" tabindex="0"><table><thead><tr>{head}</tr></thead>'
            f"<tbody>{body}</tbody></table></div>"
            + f'<p class="rows">{len(cells):,} rows; scroll for more, or click a column to sort.</p>'
            * is_long
        )

    def records(self, rows: Sequence[Mapping[str, object]]) -> None:
        """A table of rows by their headers, without the columns that are all None."""
        header = [key for key in rows[0] if any(row[key] is not None for row in rows)]
        self.table(header, ([row[key] for key in header] for row in rows))

    def lines(
        self,
        title: str,
        lines: Iterable[Line],
        *,
        x_label: str = "",
        y_label: str = "",
        log_x: bool = False,
        log_y: bool = False,
        from_zero: bool = False,
        marker: tuple[float, str] | None = None,
        labels: Sequence[str] | None = None,
    ) -> None:
        """A chart with hover and zoom, unless there are no points. `marker` is a labelled upright line.

        With `labels`, x counts from 0 and is shown by those names.
        """
        drawn = [
            {
                "name": line.name,
                "x": _rounded(line.x, 9),
                "y": _rounded(line.y),
                "style": line.style,
                "colour": index if line.colour is None else line.colour,
            }
            for index, line in enumerate(lines)
            if any(map(is_number, line.y))
        ]
        if drawn:
            axes = {"xLabel": x_label, "yLabel": y_label, "logX": log_x, "logY": log_y, "fromZero": from_zero}
            self._chart("lines", title, lines=drawn, marker=marker, labels=labels and list(labels), **axes)

    def stacked_bars(
        self, title: str, labels: Sequence[str], parts: Mapping[str, Sequence[float]], *, unit: str = ""
    ) -> None:
        """A bar for each label, made of `parts`."""
        if labels and parts:
            stacked = [{"name": name, "values": _rounded(values)} for name, values in parts.items()]
            self._chart("bars", title, labels=list(labels), parts=stacked, unit=unit)

    def forecasts(
        self, title: str, columns: Sequence[str], examples: Sequence[Mapping[str, Any]], **look: Any
    ) -> None:
        """Forecasts against truth, with a choice of series, window and column.

        An example is {series, times, truth, forecasts: [{name, colour, values}]}, with a list for each
        column in `truth` and in `values`. So have a forecast's `low` and `high`, its 90% interval, and
        `inner_low` and `inner_high`, its 50% one. `look` may have the times' `zone`, and `large`.
        """
        self._chart("forecasts", title, columns=list(columns), examples=list(examples), **look)

    def maps(
        self,
        title: str,
        maps: Sequence[Map],
        latitudes: Sequence[float],
        longitudes: Sequence[float],
        *,
        centred: bool = False,
    ) -> None:
        """Maps on one scale of colours, which is `centred` on zero for differences."""
        drawn = [{"name": own.name, "rows": [_rounded(row) for row in own.rows]} for own in maps]
        self._chart("maps", title, maps=drawn, latitudes=latitudes, longitudes=longitudes, centred=centred)

    def choices(self, label: str, names: Sequence[str]) -> Iterator[int]:
        """Yields each name's place. What is added meanwhile shows when the reader chooses that name."""
        options = "".join(f"<option>{escape(name)}</option>" for name in names)
        picker = f"<label>{escape(label)}<select>{options}</select></label>" * (len(names) > 1)
        self._body.append(f'<div class="choices"><div class="pickers">{picker}</div>')
        for place in range(len(names)):
            self._body.append(f'<div class="choice"{" hidden" * bool(place)}>')
            yield place
            self._body.append("</div>")
        self._body.append("</div>")

    @contextmanager
    def titled(self, title: str) -> Iterator[None]:
        """What is added inside stays together, as one item of `side_by_side`."""
        self._body.append(f'<div class="titled"><h3>{escape(title)}</h3>')
        yield
        self._body.append("</div>")

    @contextmanager
    def folded(self, summary: str) -> Iterator[None]:
        """What is added inside stays hidden until the reader opens it."""
        self._body.append(f"<details><summary>{escape(summary)}</summary>")
        yield
        self._body.append("</details>")

    @contextmanager
    def side_by_side(self) -> Iterator[None]:
        """What is added inside shares a row, where the screen is wide enough."""
        self._body.append('<div class="pair">')
        yield
        self._body.append("</div>")

    def html(self) -> str:
        assets = files("instep._report") / "assets"
        script = '"use strict";\n' + "".join((assets / name).read_text("utf-8") for name in SCRIPTS)
        digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
        # The browser itself then refuses any other script, and any request.
        policy = f"default-src 'none'; img-src data:; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
        # Without "<", no name can end the element that holds the data.
        charts = json.dumps(self._charts, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
        menu = "".join(
            f'<a href="#part-{index}">{escape(text)}</a>' for index, text in enumerate(self._headings, 1)
        )
        page = (assets / "page.html").read_text("utf-8")
        filled = page.format(
            policy=policy,
            title=escape(self._title),
            subtitle=escape(self._subtitle),
            style=(assets / "page.css").read_text("utf-8"),
            menu=menu,
            body="\n".join(self._body),
            charts=charts,
            script=script,
        )
        # A file name that is not valid UTF-8 arrives with lone surrogates.
        return filled.encode("utf-8", "replace").decode()

    def write(self, path: Path) -> None:
        with writing(path):
            write_text(path, self.html())

    def _chart(self, kind: str, title: str, **content: Any) -> None:
        self._body.append(
            f'<figure data-chart="{len(self._charts)}"><figcaption>{escape(title)}</figcaption></figure>'
        )
        self._charts.append({"kind": kind, "title": title, **content})


def _rounded(values: Iterable[float | None], digits: int = 5) -> list[float | None]:
    return [
        (value if isinstance(value, int) else float(f"{value:.{digits}g}")) if is_number(value) else None
        for value in values
    ]


def _as_cell(value: object) -> Cell:
    if isinstance(value, Cell):
        return value
    if isinstance(value, bool):
        return Cell("yes" if value else "no")
    if is_number(value):
        return Cell(number(value), value)
    return Cell(ABSENT if value is None or isinstance(value, float) else str(value))


def _cell_html(cell: Cell, align: str) -> str:
    classes = f"{align} {cell.tone}".strip()
    attributes = f' class="{classes}"' if classes else ""
    if is_number(cell.value):
        attributes += f' data-value="{cell.value:.8g}"'
    return f"<td{attributes}>{escape(cell.text)}</td>"
