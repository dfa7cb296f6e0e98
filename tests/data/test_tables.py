"""Tables as people really save them."""

import bz2
import io
import lzma
import zipfile
from datetime import UTC, date, datetime, timedelta

import numpy as np
import openpyxl
import pytest

from instep import InputError
from instep._data import ReadOptions, read
from instep._data.tables import text
from tests.data.samples import TIMES, VALUES, csv_text, labels, read_text, timed

CLEAN = csv_text()
HEAD, *BODY = CLEAN.splitlines(keepends=True)


def dated(pattern):
    return csv_text(time=lambda time: time.strftime(pattern))


def epoch(per_second):
    return csv_text(time=lambda time: str(int(time.replace(tzinfo=UTC).timestamp()) * per_second))


def german(number):
    return f"{number:,.2f}".translate(str.maketrans(",.", ".,"))


def with_row(row, at):
    return "".join([HEAD, *BODY[:at], row, *BODY[at:]])


def zipped(content):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("inner.csv", content)
    return file.getvalue()


SPELLINGS = {
    "semicolons": csv_text(";"),
    "tabs": csv_text("\t"),
    "pipes": csv_text("|"),
    "aligned with spaces": csv_text("   ", time=datetime.isoformat),
    "spaces, and one in the time": csv_text(" "),
    "padded": csv_text(" , "),
    "padded quotes": csv_text(", ", number='"{:,}"'.format),
    "crlf": csv_text(end="\r\n"),
    "cr": csv_text(end="\r"),
    "no last line end": CLEAN[:-1],
    "separator at each end": csv_text(end=",\n"),
    "separator at the rows' ends": HEAD + "".join(row[:-1] + ",\n" for row in BODY),
    "utf-8 mark": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 with no mark": CLEAN.encode("utf-16-be"),
    "windows-1252": ("Zählerstände in °C\n" + CLEAN).encode("cp1252"),
    "bzip2": bz2.compress(CLEAN.encode(), 1),
    "xz": lzma.compress(CLEAN.encode(), preset=0),
    "decimal comma": csv_text(";", number=lambda number: str(number).replace(".", ",")),
    "quoted decimal comma": csv_text(number=lambda number: f'"{number}"'.replace(".", ",")),
    "thousands points": csv_text(";", number=german),
    "thousands spaces": csv_text(";", number=lambda number: german(number).replace(".", "\xa0")),
    "thousands commas": csv_text(number='"{:,}"'.format),
    "exponents": csv_text(number="{:.8E}".format),
    "minus signs": csv_text(number=lambda number: str(number).replace("-", "\u2212")),
    "brackets": csv_text(number=lambda number: f"({-number})" if number < 0 else str(number)),
    "units in cells": csv_text(number="{} kW".format),
    "units and decimal commas": csv_text(";", number=lambda number: f"{german(number)} kW"),
    "thousands commas between tabs": csv_text("\t", number="{:,}".format),
    "tags": csv_text(end=",a;b|c\n"),
    "a NUL in a remark": csv_text(end=",ok\n").replace("ok", "ok\0", 2),
    "title": "Plant report,,\n,,\n" + CLEAN,
    "metadata": "Exported:,2024-04-01\nSite,7,North\n\n" + CLEAN,
    "comments": "# Exported 2024-04-01, by hand\n" + CLEAN + "# end\n",
    "commented header": "# " + CLEAN,
    "excel's separator line": "sep=;\n" + csv_text(";"),
    "code fence": f"```csv\n{CLEAN}```\n",
    "units row": with_row(",°C,kW\n", 0),
    "full units row": with_row("yyyy-mm-dd hh:mm,degC,megawatts\n", 0),
    "group row": "Details,Values,\n" + CLEAN,
    "blank rows": with_row("\n   \n,,\n", 9) + "\n\n",
    "total": CLEAN + "Total,100.5,60000\n",
    "footer": CLEAN + "Source: meter 7,,\n",
    "joined files": with_row(HEAD, 20),
    "newest first": "".join([HEAD, *reversed(BODY)]),
    "row numbers": "".join(f"{'' if not at else at - 1},{row}" for at, row in enumerate([HEAD, *BODY])),
    "remarks": "".join(row[:-1] + ',"a, b\nc"\n' for row in [HEAD, *BODY]),
    "capitals": HEAD.upper() + "".join(BODY),
    "no header": "".join(BODY),
    "day first": dated("%d/%m/%Y %H:%M"),
    "month first": dated("%m/%d/%Y %I:%M:%S %p"),
    "dots": dated("%d.%m.%Y %H:%M"),
    "short year": dated("%m/%d/%y %H:%M"),
    "year slashes": dated("%Y/%m/%d %H:%M"),
    "month name": dated("%d-%b-%Y %H:%M"),
    "long words": dated('"%A, %B %d, %Y %I:%M %p"'),
    "ctime": dated("%a %b %d %H:%M:%S %Y"),
    "packed": dated("%Y%m%dT%H%M%S"),
    "digits": dated("%Y%m%d%H%M"),
    "zulu": dated("%Y-%m-%dT%H:%M:%S.000Z"),
    "utc": dated("%Y-%m-%d %H:%M:%S UTC"),
    "seconds": epoch(1),
    "milliseconds": epoch(10**3),
    "nanoseconds": epoch(10**9),
    "serial days": csv_text(
        time=lambda time: f"{(time - datetime(1899, 12, 30)).total_seconds() / 86400:.10f}"
    ),
    "date and time": dated("%d/%m/%Y,%H.%M.%S").replace("time", "Date,Time").replace(".00.00", ":00:00"),
    "date and dotted time": dated("%d/%m/%Y,%H.%M.%S").replace("time", "Date,Time"),
    "date and hour": dated("%Y-%m-%d,%H").replace("time", "date,hour"),
    "digits and hhmm": dated("%Y%m%d,%H%M").replace("time", "date,time"),
    "fields": dated("%Y,%m,%d,%H").replace("time", "year,month,day,hour"),
}


@pytest.fixture(params=["one chunk", "many chunks"])
def chunking(request, monkeypatch):
    if request.param == "many chunks":
        monkeypatch.setattr(text, "FIRST_BYTES", 300)
        monkeypatch.setattr(text, "CHUNK_BYTES", 170)


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_gives_the_same(tmp_path, chunking, spelling):
    dataset = read_text(tmp_path, SPELLINGS[spelling])
    np.testing.assert_array_equal(dataset.values, VALUES)
    assert [label[:19] for label in labels(dataset)] == list(map(str, TIMES))
    assert [name.lower() for name in dataset.columns] == (
        ["1", "2"] if spelling == "no header" else ["temp", "load"]
    )


def test_a_zipped_table(tmp_path):
    np.testing.assert_array_equal(read_text(tmp_path, zipped(CLEAN), "data.csv.zip").values, VALUES)


@pytest.mark.parametrize(
    "word", ["", " ", "NA", "n/a", "NaN", "null", "None", "-", "?", "#N/A", "#DIV/0!", "inf", "-9999"]
)
def test_a_missing_value_is_filled_and_marked(tmp_path, chunking, word):
    dataset = read_text(tmp_path, CLEAN.replace(f",{VALUES[30, 0]},", f",{word},"))
    assert np.argwhere(~dataset.observed).tolist() == [[30, 0]]
    assert dataset.values[30, 0] == VALUES[29, 0]


def test_the_user_can_name_missing_values_and_a_real_minus_999_stays(tmp_path):
    content = timed(range(5), [4, "offline", "7777.0", 3, 2])
    assert read_text(tmp_path, content, missing_values="Offline,7777").observed.ravel().tolist() == [
        1,
        0,
        0,
        1,
        1,
    ]
    assert read_text(tmp_path, timed(range(4), [500, -999, -700, 20])).observed is None


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("2024-03-20 00:00:00,about 3,7\n", r"row 32: 'about 3' in column 'temp' is not a number"),
        ('2024-03-20 00:00:00,"3,5",7\n', r"row 32: '3,5' in column 'temp'.*`decimal`"),
        ("2024-02-30 00:00:00,3,7\n", r"row 32: '2024-02-30 00:00:00' in column 'time' is not a time"),
        ("2024-03-20 00:00:00,3\n", r"row 32: it has 2 cells, and the header has 3"),
        ("2024-03-20 00:00:00,3,7,9\n", r"row 32: it has 4 cells"),
        ('2024-03-20 00:00:00,3,"7\n', r"row 32: a quote opens a cell"),
    ],
)
def test_a_bad_row_is_named(tmp_path, chunking, row, message):
    with pytest.raises(InputError, match=rf"data\.csv, {message}"):
        read_text(tmp_path, with_row(row, 30))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        (HEAD, "no rows of data"),
        ("time,note\n2024-01-01,a\n2024-01-02,b\n", r"no numeric column.*note \(text\)"),
        ("<!DOCTYPE html><p>Not found", "web page"),
        ('{"error": "quota"}', "JSON"),
        (bytes(range(256)) * 8, "binary data"),
        (timed(range(3), [1, 2, 1e200]), "beyond 1e\\+150 in x"),
        ("time\tx\n1\t1,234\n2\t2,500\n", r"1\.234 with `decimal` ',', or 1234 with `decimal` '\.'"),
        ("time;x\n1;1.234\n2;500\n", "ambiguous"),
        ("made,sold,x\n2024-01-01,2024-02-01,1\n2024-01-02,2024-02-09,2\n", "made, sold.*`time_column`"),
    ],
    ids=range(10),
)
def test_what_cannot_be_read_says_why(tmp_path, content, message):
    with pytest.raises(InputError, match=rf"data\.csv.*{message}"):
        read_text(tmp_path, content)


def test_flags_settle_what_is_ambiguous(tmp_path):
    content = "time\tx\n1\t1,234\n2\t2,500\n"
    assert read_text(tmp_path, content, decimal=",").values.ravel().tolist() == [1.234, 2.5]
    assert read_text(tmp_path, content, decimal=".").values.ravel().tolist() == [1234, 2500]
    assert read_text(tmp_path, "time,вес\n1,2\n2,3\n".encode("cp1251"), encoding="cp1251").columns == ["вес"]


def test_constant_empty_and_text_columns(tmp_path, chunking):
    rows = [
        f"{row[:-1]},5,,ok,{'late text' if at > 30 else ''},{at if at == 3 else ''}\n"
        for at, row in enumerate(BODY)
    ]
    dataset = read_text(tmp_path, "time,temp,load,fixed,void,state,remark,rare\n" + "".join(rows))
    assert dataset.columns == ["temp", "load", "fixed"] and np.isfinite(dataset.values).all()
    reasons = {name: reason.split(" (")[0] for name, reason in dataset.ignored.items()}
    assert reasons == {"void": "no values", "state": "text", "remark": "text", "rare": "mostly missing"}
    assert all(name in " ".join(dataset.notes) for name in [*reasons, "fixed"])


@pytest.mark.parametrize(
    ("content", "columns", "values"),
    [
        ("1.5\n2.5\n\n3\n", ["0"], [[1.5], [2.5], [3]]),
        ("x\n1,5\n2,25\n", ["x"], [[1.5], [2.25]]),
        ("0,1\n5,6\n7,9\n", ["0", "1"], [[5, 6], [7, 9]]),
        ("# a b\n1e0 2e0\n3e0 5e0\n", ["a", "b"], [[1, 2], [3, 5]]),
        ("a,b\n1,2\nNA,NA\n3,4\nTotal,6\n", ["a", "b"], [[1, 2], [1, 2], [3, 4]]),
        ("T,p\n21.5,1\n20.1,2\n22.9,3\n20.7,3\n", ["T", "p"], [[21.5, 1], [20.1, 2], [22.9, 3], [20.7, 3]]),
        ("date,0,1,OT\n2024-01-01,1,2,3\n2024-01-02,4,5,6\n", ["0", "1", "OT"], [[1, 2, 3], [4, 5, 6]]),
        ("time,7,9\n0.1,1,2\n0.2,4,5\n", ["7", "9"], [[1, 2], [4, 5]]),
        (",A,B\n,x,x\ndate,,\n2024-01-01,1,2\n2024-01-02,4,5\n", ["A", "B"], [[1, 2], [4, 5]]),
        (
            "t,A,,B,\nt,x,y,x,y\n1,1,2,3,4\n2,5,6,7,8\n",
            ["A_x", "A_y", "B_x", "B_y"],
            [[1, 2, 3, 4], [5, 6, 7, 8]],
        ),
        ("t,x,x\n1,1,2\n2,5,6\n", ["x", "x_3"], [[1, 2], [5, 6]]),
    ],
    ids=range(11),
)
def test_headers_of_other_shapes(tmp_path, content, columns, values):
    dataset = read_text(tmp_path, content)
    assert (dataset.columns, dataset.values.tolist()) == (columns, values)


@pytest.mark.parametrize("end", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("header", "row", "empty"),
    [("a,b", "{}.5,1.5", ","), ("a\tb", "{}.5\t1.5", "\t"), ("a", "{}.5", '""'), (",a", "{0},{0}.5", "{},")],
)
def test_with_no_time_a_row_of_empty_cells_is_missing(tmp_path, chunking, end, header, row, empty):
    rows = [(empty if 50 <= at < 53 or 100 <= at < 190 else row).format(at) for at in range(200)]
    rows = [header, *rows[:70], "", "  ", "# a note", *rows[70:], *[empty.format("")] * 99, ""]
    dataset = read_text(tmp_path, end.join(rows) + end)
    assert dataset.segments.tolist() == [(0, 0, 100), (0, 100, 110)]
    assert dataset.values[48:55, 0].tolist() == [48.5, 49.5, 49.5, 49.5, 49.5, 53.5, 54.5]
    counts = [dataset.repairs[key] for key in ("rows_without_values", "rows_blank", "rows_not_data")]
    assert counts == [93, 2, 1]


def test_with_no_time_an_empty_row_between_series_belongs_to_neither(tmp_path):
    dataset = read_text(tmp_path, "station,x\na,1\na,2\n,\nb,3\nb,5\n")
    assert (dataset.series, dataset.values.ravel().tolist()) == (["a", "b"], [1, 2, 3, 5])


@pytest.mark.parametrize("direction", [1, -1])
def test_times_of_day_go_on_past_midnight(tmp_path, chunking, direction):
    rows = [f"{(22 + at) % 24:02}:00:00,{site},{at}.5\n" for site in "ab" for at in range(60)]
    dataset = read_text(tmp_path, "time,site,x\n" + "".join(rows[::direction]))
    assert dataset.values.ravel().tolist() == [at + 0.5 for at in range(60)] * 2
    assert (dataset.step_seconds, dataset.repairs["midnights"]) == (3600, 6)


def test_shuffled_times_of_day_are_only_sorted(tmp_path):
    hours = np.random.default_rng(0).permutation(24).tolist()
    dataset = read_text(tmp_path, timed([f"{hour:02}:00" for hour in hours], hours))
    assert dataset.values.ravel().tolist() == list(range(24))


@pytest.mark.parametrize("spell", [str, lambda time: int(time.replace(tzinfo=UTC).timestamp())])
@pytest.mark.parametrize(
    ("name", "part"), [("mm", "month"), ("day", "day"), ("hr", "hour"), ("mi", "minute"), ("sec", "second")]
)
def test_a_column_is_part_of_the_time_only_if_it_equals_that_part(tmp_path, spell, name, part):
    def table(numbers):
        rows = (f"{spell(time)},{at}.5,{numbers[at]}\n" for at, time in enumerate(TIMES))
        return read_text(tmp_path, f"time,x,{name}\n" + "".join(rows))

    assert table([at * 7 % 5 for at in range(40)]).columns == ["x", name]
    assert table([getattr(time, part) for time in TIMES]).ignored == {name: "part of the time"}


def test_the_parts_of_a_year_beside_a_date_are_no_signals(tmp_path):
    days = [date(2020, 12, 20) + timedelta(5 * at) for at in range(90)]
    rows = (
        f"{day},{at}.5,{day:%y,%V,%j},{(day.month + 2) // 3},{(day.month + 5) // 6}\n"
        for at, day in enumerate(days)
    )
    assert read_text(tmp_path, "date,x,yy,week,doy,quarter,half\n" + "".join(rows)).columns == ["x"]


def test_a_total_does_not_make_a_part_of_the_time_a_signal(tmp_path):
    rows = "".join(f"{time},{at}.5,{time.day}\n" for at, time in enumerate(TIMES))
    assert read_text(tmp_path, f"time,x,day\n{rows}Total,800,488\n").columns == ["x"]


def test_a_dirty_first_row_is_not_taken_for_units(tmp_path):
    with pytest.raises(InputError, match="row 2: 'about 3'"):
        read_text(tmp_path, "a,b\nabout 3,4\n1,2\n5,6\n7,8\n")


def test_workbooks(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Read me: exported", 2024])
    sheet = book.create_sheet("Data")
    for row in [["Plant report"], [], [None, "time", "temp", "load"], [None, None, "°C", "kW"]]:
        sheet.append(row)
    for time, row in zip(TIMES, VALUES.tolist(), strict=True):
        sheet.append([None, time, row[0], str(row[1])])
    book.save(path := tmp_path / "book.xlsx")
    assert read(path).fingerprint() == read_text(tmp_path, CLEAN).fingerprint()

    book.copy_worksheet(sheet)["C9"] = "broken"
    book.save(path)
    with pytest.raises(InputError, match=r"'Data', 'Data Copy'.*`sheet`"):
        read(path)
    with pytest.raises(InputError, match="sheet 'Data Copy', row 9: 'broken' in column 'temp'"):
        read(path, ReadOptions(sheet="data copy"))
