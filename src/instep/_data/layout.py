"""Every guess made in reading, so that new rows are read as the old ones were."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from instep._base.errors import InputError
from instep._data.calendars.calendar import Calendar
from instep._data.names import require_names

_BY_COLUMN = ("categories", "missing_codes", "spans", "fillers")


@dataclass(frozen=True)
class Layout:
    columns: list[str] = field(default_factory=list)
    inputs: list[str] = field(default_factory=list)  # those of the columns that may be text or truth values
    categories: dict[str, list[str]] = field(default_factory=dict)  # a value's place is its code
    missing_codes: dict[str, list[float]] = field(default_factory=dict)
    spans: dict[str, list[float]] = field(default_factory=dict)  # least and most: what a new code lies beyond
    fillers: dict[str, float] = field(default_factory=dict)  # for a series that lacks the column

    # "none" where the user said so, and None where there was none to find.
    time_column: str | None = None
    series_column: str | None = None
    time_parts: dict[str, str] = field(default_factory=dict)  # what each column gives, such as "hour"
    time_numbers: str | None = None  # times written as numbers: "plain", "digits", "epoch" or "serial"
    date_order: str | None = None
    calendar: Calendar = field(default_factory=Calendar)
    numbered_keys: list[str] = field(default_factory=list)  # series columns whose labels are whole numbers
    last_year: int | None = None  # of dates whose years have two digits
    unfolded: bool = False  # time also ran along the header

    separator: str | None = None
    decimal: str | None = None
    other_decimal: list[str] = field(default_factory=list)  # columns that have the other mark

    # The user's flags, which hold for new rows too.
    resample: str | None = None
    max_gap: int | None = None
    timezone: str | None = None
    missing_values: list[str] | None = None
    encoding: str | None = None
    sheet: str | None = None

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, held: Mapping[str, Any]) -> "Layout":
        try:
            return cls(**{**held, "calendar": Calendar(**held["calendar"])})
        except (KeyError, TypeError) as error:
            raise InputError(
                f"The stored layout of the data is damaged, or is from a newer instep ({error}). "
                "Copy the run's folder again, or upgrade instep."
            ) from error

    def only(self, names: Iterable[str]) -> "Layout":
        """For a table that has just the series and time columns, and these."""
        kept = require_names(list(names), self.columns, "to read", "The training data")
        held = set(kept)
        by_column: dict[str, Any] = {
            key: {name: fact for name, fact in getattr(self, key).items() if name in held}
            for key in _BY_COLUMN
        }
        return replace(self, columns=kept, inputs=[name for name in self.inputs if name in held], **by_column)
