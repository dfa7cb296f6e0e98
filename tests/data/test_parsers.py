"""Each parser undoes an independent writer, and survives any text."""

import csv
import io
import math
from datetime import UTC, date, datetime, timedelta, timezone
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from instep import InputError
from instep._data import read
from instep._data.arrow_numpy import from_numpy, from_texts, to_numpy
from instep._data.calendars.spellings import parse_period
from instep._data.numbers import Style, parse_number, parse_numbers
from instep._data.parts import DATE, NO_TIME
from instep._data.readers.noaa.isd import _parse as parse_isd
from instep._data.tables import text
from instep._data.tables.dates import looks_like_date, parse_clock, parse_date, parse_stamps
from tests.data.test_reader_contract import isd_line

NUMBER_LIKE = st.text("0123456789.,+-eE() '\u2212\xa0\uff11²naNAif%x_", max_size=9)
DATE_LIKE = st.text("0123456789-/.: TZ+QWmarp年\n", max_size=24)
MOMENTS = st.datetimes(datetime(1969, 1, 2), datetime(2068, 12, 30))


def micros(moment):
    return (moment.replace(tzinfo=moment.tzinfo or UTC) - datetime(1970, 1, 1, tzinfo=UTC)) // timedelta(
        microseconds=1
    )


@given(
    st.decimals(-(10**12), 10**12, places=3),
    st.sampled_from([(".", ","), (".", ""), (".", "'"), (",", "."), (",", ""), (",", "\u202f")]),
    st.sampled_from(["-{}", "\u2212{}", "({})", "{}-"]),
)
def test_numbers_in_any_locale(number, marks, negative):
    written = f"{abs(number):,}".translate({ord("."): marks[0], ord(","): marks[1]})
    written = negative.format(written) if number < 0 else written
    assert parse_number(f" {written} ", Style(marks[0])) == float(number)


@given(st.lists(NUMBER_LIKE | st.floats().map(repr), max_size=8), st.sampled_from([".", ","]))
def test_a_column_of_numbers_is_parsed_as_each_cell_is(cells, mark):
    values, bad = parse_numbers(from_texts(cells), Style(mark))
    one_by_one = [parse_number(cell, Style(mark)) for cell in cells]
    np.testing.assert_array_equal(values, [math.nan if number is None else number for number in one_by_one])
    assert bad.tolist() == [row for row, number in enumerate(one_by_one) if number is None]


@pytest.mark.parametrize(
    "cell", ["1,23", "12,34.5", "1.2.3", "10²", "1_000", "0x10", "1e", "--1", "1 2", "0,123"]
)
def test_what_is_nearly_a_number_is_refused(cell):
    assert parse_number(cell, Style(".")) is None


@given(
    st.lists(MOMENTS, min_size=1, max_size=4),
    st.sampled_from(
        [("%Y-%m-%d", None), ("%Y/%m/%d", None), ("%d %b %Y", None), ("%B %d, %Y", None),
         ("%a, %d-%b-%y", None), ("%Y年%m月%d日", None), ("%d/%m/%Y", "dmy"), ("%m/%d/%y", "mdy"),
         ("%d.%m.%y", "dmy"), ("%y-%m-%d", "ymd")]
    ),
    st.sampled_from([" %H:%M:%S.%f", "T%H:%M:%S.%f", "  %I:%M:%S.%f %p", " %H:%M:%S,%f"]),
    st.none() | st.integers(-12 * 4, 14 * 4),
)  # fmt: skip
def test_dates_in_any_spelling(moments, spelling, clock, quarters):
    pattern, order = spelling
    if quarters is not None:
        moments = [moment.replace(tzinfo=timezone(timedelta(minutes=15 * quarters))) for moment in moments]
    stamps = parse_stamps(from_texts([moment.strftime(pattern + clock + "%z") for moment in moments]), order)
    assert stamps.readings[DATE].tolist() == list(map(micros, moments))
    assert stamps.offsets is None if quarters is None else set(stamps.offsets.tolist()) == {quarters * 900}


@pytest.mark.parametrize(
    ("written", "day"),
    [("2024-03", "03-01"), ("Mar-24", "03-01"), ("03/2024", "03-01"), ("2024Q3", "07-01"),
     ("Q2 2024", "04-01"), ("2024M11", "11-01"), ("2024-W02", "01-08"), ("3rd of March 2024", "03-03"),
     ("5. März 2024", "03-05")],
)  # fmt: skip
def test_periods_and_words(written, day):
    assert set(parse_date(written).values()) == {(date.fromisoformat(f"2024-{day}") - date(1970, 1, 1)).days}


@given(st.lists(DATE_LIKE | st.text(max_size=8), min_size=1, max_size=5))
def test_any_text_is_a_time_or_is_not(cells):
    for times in parse_stamps(from_texts(cells)).readings.values():
        assert all(looks_like_date(cell) for cell, time in zip(cells, times, strict=True) if time != NO_TIME)
    assert all(clock is None or 0 <= clock[0] <= 86_401_000_000 for clock in map(parse_clock, cells))


@given(
    st.integers(1, 999),
    st.sampled_from([("ms", 1e-3), ("s", 1), (" mins", 60), ("H", 3600), ("days", 86400)]),
)
def test_periods(count, unit):
    assert parse_period(f"{count}{unit[0]}") == (count * unit[1], 0)


@pytest.mark.parametrize("period", ["", "0h", "1m", "MS", "1.5mo", "-1h", "1e400s"])
def test_a_period_that_is_unclear_is_refused(period):
    with pytest.raises(InputError, match="15min"):
        parse_period(period)


@given(
    st.lists(st.lists(st.text('a1,"\né ', max_size=4), min_size=2, max_size=2), min_size=1, max_size=60),
    st.integers(40, 90),
    st.sampled_from(["utf-8", "utf-16"]),
)
def test_chunks_end_with_whole_rows(rows, size, encoding):
    csv.writer(file := io.StringIO()).writerows(rows)
    content = file.getvalue().encode(encoding)
    blocks = (content[at : at + size] for at in range(0, len(content), size))
    source = SimpleNamespace(head=content[:4], blocks=lambda *sizes: blocks)
    chunks = text.row_chunks(source, None)
    assert [row for chunk in chunks for row in csv.reader(io.StringIO(chunk.decode(), newline=""))] == rows


@given(
    st.lists(
        st.tuples(MOMENTS, st.integers(-932, 618), st.integers(8600, 10900), st.sampled_from("0123456789AU")),
        min_size=1,
        max_size=5,
    )
)
def test_isd_reports(reports):
    content = "".join(
        isd_line(time, (heat, 9999, pressure, 31), quality=code * 4) for time, heat, pressure, code in reports
    )
    parsed = parse_isd(content.encode(), None, 1)
    assert parsed.stamps.readings[DATE].tolist() == [
        micros(time.replace(second=0, microsecond=0)) for time, *_ in reports
    ]
    np.testing.assert_array_equal(
        parsed.values, [[heat / 10, np.nan, p / 10, 3.1] for _, heat, p, _ in reports]
    )
    assert parsed.flagged[:, 0].tolist() == [code in "2367" for *_, code in reports]


@given(st.lists(st.none() | st.floats(allow_nan=False), max_size=30), st.integers(0, 12))
def test_arrays_cross_between_arrow_and_numpy(numbers, skip):
    expected = np.array(numbers, float)[skip:]
    np.testing.assert_array_equal(to_numpy(pa.array(numbers, pa.float64())[skip:]), expected)
    np.testing.assert_array_equal(to_numpy(from_numpy(np.array(numbers, float) > 0)[skip:]), expected > 0)


@pytest.mark.slow
@given(
    st.lists(
        st.lists(
            NUMBER_LIKE | DATE_LIKE | st.sampled_from(["time", "id", "x", "1", "2024-01-01"]), max_size=4
        ),
        max_size=6,
    ),
    st.sampled_from(",;\t "),
)
def test_any_table_gives_finite_data_or_an_input_error(tmp_path_factory, rows, separator):
    path = tmp_path_factory.getbasetemp() / "any.csv"
    path.write_text("\n".join(map(separator.join, rows)), encoding="utf-8")
    try:
        assert np.isfinite(read(path).values).all()
    except InputError as error:
        assert "any.csv" in str(error)
