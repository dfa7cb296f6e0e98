"""instep.modes: read a record, estimate its oscillations, and follow them through time."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np

from instep._base.errors import InputError, suggest
from instep._base.spelling import setting
from instep._data import Dataset, ReadOptions, read
from instep._dynamics.channels import reading_notes, usable_stretches
from instep._dynamics.limits import Band, check_size, sliding_starts, span_in_rows
from instep._models.modal.estimate import NINETY, Estimate
from instep._models.modal.record import FEWEST_ROWS, Piece, Record, prepare
from instep._models.modal.ringdown import fit_ringdown
from instep._models.modal.subspace import Share, fit_subspace
from instep._ranks.world import current, init, placement

logger = logging.getLogger(__name__)

FORMAT = 1
_MAX_GAP = 50  # rows: the estimators bridge a gap far better than a forecaster's inputs can be
_COLUMNS_DRAWN = 4
_VALUES_OF_A_RUN = 2_000_000


def modes(
    data: Any,
    *,
    band: str | Sequence[float] | None = None,
    window: str | int | None = None,
    every: str | int | None = None,
    report: str | os.PathLike[str] | None = None,
    **reading: Any,
) -> dict[str, Any]:
    """The oscillations in `data`, strongest first, as `instep modes` gives them in JSON.

    `band` is the lowest and highest frequency to list, in hertz. With `window` (rows, or a span such as
    "5min") they are also estimated in a window that slides on by `every`. `report` names an HTML file to
    write. The other keywords say how to read the data. In a job of several ranks, all of them call this.
    """
    known = [flag.name for flag in fields(ReadOptions)]
    if unknown := reading.keys() - known:
        name = min(unknown)
        raise InputError(
            f"modes has no setting {name!r}. {suggest(name, [*known, 'band', 'window', 'every'])}"
        )
    if every is not None and window is None:
        raise InputError(f"{setting('every')} says how far a window slides, and needs {setting('window')}.")
    if report is not None:
        from instep._report.modes import check_place

        check_place(Path(report))
    world = current() or (init() if placement().launcher else None)
    share = Share(world.rank, world.size, lambda sums: world.allreduce(sums, "modes")) if world else Share()
    if reading.get("max_gap") is None:
        reading["max_gap"] = _MAX_GAP
    dataset = read(data, ReadOptions(**reading), log_notes=False)
    check_size(dataset)
    stretches, kept, notes = usable_stretches(dataset)
    step = dataset.step_seconds or 1.0
    if not dataset.step_seconds:
        notes.append("The rows have no times, so a row counts as one second.")
    chosen = Band.of(band, dataset.source, step, max(map(len, stretches)), notes)
    meter = _Meter(dataset, [dataset.columns[place] for place in kept], step, chosen, share)
    windows = None if window is None else meter.sliding(stretches, window, every)
    record, estimate = meter.estimate(stretches)
    result: dict[str, Any] = {
        "format": FORMAT,
        "source": dataset.source,
        "method": estimate.method,
        "step_seconds": dataset.step_seconds,
        "band_hz": [chosen.low, chosen.high],
        "stretches": [
            meter.place(piece.start, len(piece) * record.stride)
            for piece in sorted(record.pieces, key=lambda piece: piece.start)
        ],
        "modes": meter.listed(record, estimate, shapes=True),
        "windows": windows,
        "notes": [*reading_notes(dataset), *notes],
    }
    if share.rank == 0:
        for note in result["notes"]:
            logger.warning("%s", note)
        if report is not None:
            from instep._report.modes import write_modes_report

            write_modes_report(result, meter.traces(record, estimate, result["modes"]), Path(report))
    return result


def modes_of(dataset: Dataset, ranges: np.ndarray) -> list[dict[str, Any]]:
    """For a run: the modes in these (start, stop) rows, or in as many of the first as take a few seconds."""
    try:
        stretches, kept, _ = usable_stretches(dataset, ranges, _VALUES_OF_A_RUN // len(dataset.columns))
    except InputError:  # too short, or constant
        return []
    names, band = [dataset.columns[place] for place in kept], Band(0, np.inf)
    meter = _Meter(dataset, names, dataset.step_seconds or 1.0, band, Share())
    return meter.listed(*meter.estimate(stretches), shapes=False)


@dataclass(frozen=True)
class _Meter:
    """Estimates in the data's own units, names and times."""

    dataset: Dataset
    columns: list[str]
    step: float  # seconds
    band: Band
    share: Share

    def estimate(self, pieces: Sequence[Piece]) -> tuple[Record, Estimate]:
        record = prepare(pieces)
        values = [piece.values for piece in record.pieces]
        estimate = fit_ringdown(values, [piece.seen for piece in record.pieces])
        return record, estimate or fit_subspace(values, self.share)

    def listed(self, record: Record, estimate: Estimate, shapes: bool) -> list[dict[str, Any]]:
        lengths = [len(piece) for piece in record.pieces]
        variances = np.average([piece.values.var(axis=0) for piece in record.pieces], axis=0, weights=lengths)
        shares = np.minimum(abs(estimate.shapes) ** 2 / np.maximum(variances, 1e-300), 1)
        energies, rate = shares.mean(axis=1), 1 / (self.step * record.stride)
        hertz = estimate.poles.imag * rate / (2 * np.pi)
        kept = estimate.certain(lengths[0]) & (self.band.low <= hertz) & (hertz <= self.band.high)
        figures = {
            "frequency_hz": hertz,
            "frequency_hz_error": NINETY * estimate.errors[1] * rate / (2 * np.pi),
            "damping_ratio": estimate.dampings,
            "damping_ratio_error": NINETY * estimate.damping_errors,
            "energy": energies,
            "energy_error": NINETY * estimate.power_errors * energies,
            "growth_per_second": estimate.poles.real * rate,
        }
        return [
            {name: float(values[mode]) for name, values in figures.items()}
            | ({"shape": self._shape(estimate.shapes[mode] * record.noise, shares[mode])} if shapes else {})
            for mode in sorted(np.flatnonzero(kept), key=lambda mode: -energies[mode])
        ]

    def _shape(self, swings: np.ndarray, shares: np.ndarray) -> dict[str, dict[str, float]]:
        phases = np.angle(swings * swings[shares.argmax()].conj(), deg=True)
        return {
            name: {"amplitude": float(abs(swing)), "phase_degrees": float(phase), "share": float(share)}
            for name, swing, phase, share in zip(self.columns, swings, phases, shares, strict=True)
        }

    def sliding(self, stretches: Sequence[Piece], window: str | int, every: str | int | None) -> list[Any]:
        rows = span_in_rows("window", window, self.dataset.step_seconds, least=FEWEST_ROWS)
        hop = rows // 2 if every is None else span_in_rows("every", every, self.dataset.step_seconds, least=1)
        found = []
        for stretch, start in sliding_starts(stretches, rows, hop):
            piece = stretch.part(start, start + rows)
            if world := current():
                world.beat()
            listed = self.listed(*self.estimate([piece]), shapes=False)
            found.append(self.place(piece.start, rows) | {"modes": listed})
        return found

    def place(self, start: int, rows: int) -> dict[str, Any]:
        series = self.dataset.series[self.dataset.series_of(start)]
        first, last = self.dataset.time_labels([start, start + rows - 1])
        return {"series": series, "start": first, "end": last}

    def traces(self, record: Record, estimate: Estimate, found: Sequence[dict[str, Any]]) -> list[Any]:
        """For the report: the columns that show the strongest modes best, beside their fit."""
        piece, count = record.pieces[0], len(estimate.fitted)
        best = (max(mode["shape"], key=lambda name: mode["shape"][name]["share"]) for mode in found)
        rows = piece.start + record.stride * np.arange(count)
        traces = []
        for name in list(dict.fromkeys(best))[:_COLUMNS_DRAWN]:
            place = self.columns.index(name)
            seen, noise = piece.seen[:count, place], record.noise[place]
            traces.append(
                {
                    "column": name,
                    "series": self.place(piece.start, count)["series"],
                    "times": self.dataset.time_labels(rows),
                    "record": np.where(seen, piece.values[:count, place] * noise, np.nan).tolist(),
                    "fit": (estimate.fitted[:, place] * noise).tolist(),
                }
            )
        return traces
