"""History, forecast and bands, drawn by matplotlib. It needs no display, and leaves pyplot's state alone."""

from io import BytesIO
from itertools import islice, product
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import Figure

from instep._forecast.problem.padding import Padding
from instep._forecast.problem.table import truth_at
from instep._forecast.serve.prediction import Prediction

_INK, _BLUE, _WASH = "#1a2130", "#2563d9", "#f1f4f9"
_HORIZONS_OF_HISTORY, _FEWEST_ROWS = 3, 40


class ForecastFigure(Figure):
    def _repr_png_(self) -> bytes:
        """A notebook shows a plain figure only once pyplot has been used."""
        self.savefig(picture := BytesIO(), format="png")
        return picture.getvalue()


def draw(made: Prediction, interval: float | None, most: int) -> Figure:
    """A panel for each of the first series and targets."""
    targets, horizon = made.histories.targets, made.values[""].shape[1]
    panels = list(islice(product(range(len(targets.series)), range(len(targets.columns))), most))
    before = max(_HORIZONS_OF_HISTORY * horizon, _FEWEST_ROWS)
    padding, calendar = Padding.of(targets, before, horizon), targets.calendar
    figure = ForecastFigure(figsize=(10, 1.6 + 2 * len(panels)), dpi=130, layout="constrained")
    for axes, (series, column) in zip(figure.subplots(len(panels), squeeze=False).flat, panels, strict=True):
        rows = padding.places(made.histories.last_rows[series]) + np.arange(1 - before, 1 + horizon)
        history, real = truth_at(targets, padding, rows)[:, column], padding.data_rows(rows)[1]
        times = padding.times(rows)
        x = calendar.civil(times) if calendar.has_dates else times / calendar.scale
        shown = slice(int(real.argmax()), before)
        axes.plot(x[shown], history[shown], color=_INK, linewidth=1.3, label="observed")
        _draw_forecast(
            axes, x[before - 1 :], {k: v[series, :, column] for k, v in made.values.items()}, interval
        )
        name = f"{targets.series[series]}: " * (len(targets.series) > 1) + targets.columns[column]
        axes.set_title(name, loc="left", fontsize=11, fontweight="bold", parse_math=False, usetex=False)
        _tidy(axes, dated=calendar.has_dates)
    figure.axes[-1].set_xlabel(f"time in {calendar.zone}" if calendar.zone else "")
    figure.legend(
        *figure.axes[0].get_legend_handles_labels(), loc="outside upper right", ncols=6, frameon=False
    )
    if len(panels) < (whole := len(targets.series) * len(targets.columns)):
        figure.supxlabel(f"The first {len(panels)} of {whole:,} forecasts", fontsize=10)
    return figure


def _draw_forecast(axes: Axes, x: Any, curves: dict[str, np.ndarray], interval: float | None) -> None:
    """`x` begins at the last row of history. Quantiles pair off into bands, from the outside in."""
    axes.axvspan(x[0], x[-1], color=_WASH, zorder=0)
    axes.plot(x[1:], curves[""], color=_BLUE, linewidth=1.8, marker="o" * (len(x) <= 7), label="forecast")
    levels = sorted((float(suffix[2:]), suffix) for suffix in curves if suffix.startswith("_q"))
    lows, highs = [own for own in levels if own[0] < 0.5], [own for own in levels if own[0] > 0.5][::-1]
    bands = [(high - low, lower, upper) for (low, lower), (high, upper) in zip(lows, highs, strict=False)]
    for level, suffix in (*lows[len(bands) :], *highs[len(bands) :]):
        axes.plot(x[1:], curves[suffix], ":", color=_BLUE, label=f"quantile {level:g}")
    bands += [(interval, "_lower", "_upper")] if interval else []
    for place, (share, lower, upper) in enumerate(sorted(bands, reverse=True)):
        label = f"{100 * share:.4g}% band" if place < 4 else None
        alpha = (0.14 + 0.1 * place / len(bands)) * min(1, 3 / len(bands))
        width = 6 * (len(x) == 2)  # a band of one row has no area
        axes.fill_between(
            x[1:], curves[lower], curves[upper], color=_BLUE, alpha=alpha, lw=width, label=label
        )


def _tidy(axes: Axes, *, dated: bool) -> None:
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.grid(axis="y", color="#e3e6ec")
    axes.set_axisbelow(True)
    axes.tick_params(axis="y", length=0)
    axes.ticklabel_format(axis="y", useOffset=False)
    axes.margins(x=0.01)
    if dated:
        axes.xaxis.set_major_locator(locator := AutoDateLocator())
        axes.xaxis.set_major_formatter(ConciseDateFormatter(locator))
