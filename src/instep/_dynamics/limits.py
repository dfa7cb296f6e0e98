"""What a record's length and rate allow, checked against what was asked for."""

from collections.abc import Sequence
from dataclasses import dataclass

from instep._base.errors import InputError
from instep._base.spelling import setting
from instep._data import Dataset
from instep._data.calendars.spellings import MONTH_SECONDS, parse_period
from instep._models.modal.estimate import FEWEST_CYCLES
from instep._models.modal.record import Piece

MOST_COLUMNS = 4096
MOST_VALUES = 50_000_000
MOST_WINDOWS = 2000


def check_size(dataset: Dataset) -> None:
    rows, columns = dataset.values.shape
    if columns > MOST_COLUMNS or rows * columns > MOST_VALUES:
        raise InputError(
            f"{dataset.source} has {rows:,} rows of {columns:,} columns, and modes takes {MOST_COLUMNS:,} "
            f"columns and {MOST_VALUES:,} values. Choose fewer {setting('columns')}, or "
            f"{setting('resample')}."
        )


@dataclass(frozen=True)
class Band:
    """The frequencies to list, in hertz."""

    low: float
    high: float

    @classmethod
    def of(
        cls, asked: str | Sequence[float] | None, source: str, step: float, rows: int, notes: list[str]
    ) -> "Band":
        """The part of the band that the record can show. A note tells of the rest."""
        slowest, fastest = FEWEST_CYCLES / (rows * step), 0.5 / step
        if asked is None:
            return cls(slowest, fastest)
        try:
            low, high = map(float, asked.split(",") if isinstance(asked, str) else asked)
        except (TypeError, ValueError):
            low = high = 0
        if not 0 <= low < high:
            raise InputError(
                f"{setting('band')} is {asked!r}. Give two frequencies in hertz, the lower first: 0.1,2."
            )
        rate = f"{source} has {1 / step:.6g} rows a second, which show nothing above {fastest:.6g} Hz"
        length = (
            f"{source} lasts {rows * step:.6g} s, too short for {FEWEST_CYCLES} cycles below {slowest:.3g} Hz"
        )
        if low >= fastest:
            raise InputError(f"{setting('band')} starts at {low:g} Hz, but {rate}. Lower the band.")
        if high <= slowest:
            raise InputError(
                f"{setting('band')} ends at {high:g} Hz, but {length}. "
                f"Give over {FEWEST_CYCLES / high:.6g} s of data."
            )
        if high > fastest:
            notes.append(f"{setting('band')} ends at {high:g} Hz, but {rate}. It ends there.")
        if 0 < low < slowest:
            notes.append(f"{setting('band')} starts at {low:g} Hz, but {length}. It starts there.")
        return cls(max(low, slowest), min(high, fastest))


def span_in_rows(name: str, span: str | int, step: float | None, least: int) -> int:
    text = str(span).strip()
    if text.isdecimal():
        rows = int(text)
    else:
        try:
            seconds, months = parse_period(text)
        except InputError:
            raise InputError(
                f"{setting(name)} is {span!r}. Give rows, or a span such as 30s or 5min."
            ) from None
        if not step:
            raise InputError(
                f"{setting(name)} is {span!r}, but the rows have no times. Give a number of rows."
            )
        rows = round((seconds or months * MONTH_SECONDS) / step)
    if rows < least:
        raise InputError(f"{setting(name, span)} is {rows:,} rows. Give at least {least}.")
    return rows


def sliding_starts(stretches: Sequence[Piece], rows: int, hop: int) -> list[tuple[Piece, int]]:
    """A stretch's last window ends with it, since the newest rows matter most."""
    starts = [(stretch, range(len(stretch) - rows, -1, -hop)[::-1]) for stretch in stretches]
    if not (count := sum(len(own) for _, own in starts)):
        longest = max(map(len, stretches))
        raise InputError(
            f"{setting('window')} is {rows:,} rows, and the longest stretch has {longest:,}. Shorten it."
        )
    if count > MOST_WINDOWS:
        raise InputError(
            f"That makes {count:,} windows, and modes takes {MOST_WINDOWS:,}. Raise {setting('every')}."
        )
    return [(stretch, start) for stretch, own in starts for start in own]
