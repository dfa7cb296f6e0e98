"""COMTRADE, JSON, .tsf, NOAA's codes, URLs, and the formats that are named but not read."""

import gzip
import json
import pickle
import sqlite3
import struct
import tarfile
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import instep
from instep import InputError
from instep._data import ReadOptions, read
from tests.data.samples import TIMES, VALUES, csv_text, labels, read_text
from tests.forecast.signals import waves
from tests.s3_server import s3_server  # noqa: F401

COUNTS = np.random.default_rng(0).integers(-3000, 3000, (300, 2))
FRAME = pd.DataFrame({"time": TIMES, "temp": VALUES[:, 0], "load": VALUES[:, 1]})


def record(kind="ASCII", rates=((15360, 300),), missing=None):
    """A relay's settings and samples, by IEEE C37.111. Sample 8 of the first channel may be missing."""
    settings = ["Süd,relay,1999", "3,2A,1D", "1,IA ,a,,A,0.5,1,0,-32767,32767,1,1,S"]
    settings += ["2,IA,b,,A,2,0,0,-32767,32767,1,1,S", "1,trip,,,0", "60", str(len(rates))]
    settings += [*(f"{rate},{last}" for rate, last in rates), *["20/07/2005,17:38:26.663700"] * 2, kind, "1"]
    rows = [
        [n + 1, 0, missing if n == 7 and missing is not None else a, b, n > 99]
        for n, (a, b) in enumerate(COUNTS)
    ]
    if kind == "ASCII":
        samples = "".join(f"{n:6},{t},{a:>7},{b:7},{trip:d}\r\n" for n, t, a, b, trip in rows).encode()
    else:
        code = {"BINARY": "h", "BINARY32": "i", "FLOAT32": "f"}[kind]
        samples = b"".join(struct.pack(f"<II2{code}H", *row) for row in rows)
    return "\r\n".join([*settings, ""]).encode("cp1252"), samples


@pytest.mark.parametrize(
    ("kind", "missing"),
    [("ASCII", 99999), ("ASCII", ""), ("BINARY", -32768), ("BINARY32", -(2**31)), ("FLOAT32", np.nan)],
)
def test_comtrade_in_each_of_its_forms(tmp_path, kind, missing):
    settings, samples = record(kind, missing=missing)
    (tmp_path / "two").mkdir()
    for name, content in (("A.CFG", settings), ("A.DAT", samples), ("A.HDR", b"A fault")):
        (tmp_path / "two" / name).write_bytes(content)
    heading = f"--- file type: DAT {kind}: {len(samples)} ---\r\n".encode()
    (tmp_path / "one.cff").write_bytes(b"--- file type: CFG ---\r\n" + settings + heading + samples)
    for name in ("two", "two/A.CFG", "two/A.DAT", "two/*", "one.cff"):
        dataset = read(tmp_path / name)
        assert dataset.columns == ["IA", "IA_2"] and dataset.repairs == {"values_filled": 1}
        assert dataset.step_seconds == pytest.approx(1 / 15360, rel=1e-9) and not dataset.observed[7, 0]
        np.testing.assert_array_equal(dataset.values[8:], (COUNTS * [0.5, 2] + [1, 0])[8:])
    assert read(tmp_path / "two", ReadOptions(columns="trip")).values.sum() == 200


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ((record("BINARY")[0], record("BINARY")[1][:-14]), "a.dat has 299 samples.*say 300"),
        ((record()[0], record()[1][:-6]), "a.dat, sample 300"),
        ((record(rates=[(60, 10**12)])), "say 1,000,000,000,000"),
        (record(rates=[(1000, 100), (250, 300)]), "1000, 250 Hz.*resample='4000us'"),
        ((record()[0][:60], record()[1]), "damaged COMTRADE"),
        (record()[:1], r"its \.dat is not beside it"),
    ],
)
def test_a_comtrade_record_that_is_not_whole(tmp_path, files, message):
    for name, content in zip(("a.cfg", "a.dat"), files, strict=False):
        (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        read(tmp_path / "a.cfg")


def test_a_real_relay_record(real_data):
    dataset = read(real_data / "field/sample_ascii.cfg")
    counts = np.loadtxt(real_data / "field/sample_ascii.dat", delimiter=",")[:, 2:6]
    np.testing.assert_allclose(dataset.values, counts * 0.1138916015625 + 0.05694580078125)
    assert dataset.step_seconds == pytest.approx(1 / 1200) and dataset.columns == ["IA", "IB", "IC", "3I0"]


def test_a_rate_whose_step_is_no_whole_number_of_microseconds():
    times = pd.Timestamp("2024-01-01") + pd.to_timedelta(np.rint(np.arange(5000) * 1e6 / 7200), "us")
    for rate, kept in (
        (7200, times),
        (14_300, times[0] + pd.to_timedelta(np.rint(np.arange(5000) * 1e6 / 14_300), "us")),
    ):
        dataset = read(pd.DataFrame({"time": kept, "x": 1.0}))
        assert dataset.step_seconds == pytest.approx(1 / rate, rel=1e-4) and not dataset.repairs


ROWS = json.loads(FRAME.to_json(orient="records", date_format="iso"))
COLUMNS = {name: [row[name] for row in ROWS] for name in FRAME}
JSON = {
    **{
        f"{orient} by time": FRAME.set_index("time").to_json(orient=orient, date_format="iso")
        for orient in ("columns", "index", "split")
    },
    **{
        orient: FRAME.to_json(orient=orient, date_format="iso")
        for orient in ("columns", "index", "records", "table", "values")
    },
    "lines": "\r\n\r\n".join(map(json.dumps, ROWS)),
    "indented documents": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "a service's reply": json.dumps({"place": [52, 13], "units": {"temp": "C"}, "hourly": COLUMNS}),
    "rows in a wrapper": json.dumps([{"page": 1, "links": [{"to": "x"}], "result": {"rows": ROWS}}]),
    "nested rows": json.dumps(
        [{"time": r["time"], "main": {"temp": r["temp"], "load": r["load"]}} for r in ROWS]
    ),
    "numbers as text": json.dumps(
        [row | {"temp": str(row["temp"])} if n % 2 else row for n, row in enumerate(ROWS)]
    ),
    "columns beside other lists": json.dumps(COLUMNS | {"levels": [0.1, 0.9]}),
    "a header row": json.dumps([list(FRAME), *(list(row.values()) for row in ROWS)]),
    "a line for each series": json.dumps({"item_id": "a"} | COLUMNS),
}


@pytest.mark.parametrize("shape", JSON)
def test_json_in_the_shapes_that_programs_write(tmp_path, shape):
    for name, encoding in (("a.json", "utf-8-sig"), ("a.jsonl", "utf-8"), ("download", "utf-16")):
        dataset = read_text(tmp_path, JSON[shape].encode(encoding), name)
        np.testing.assert_array_equal(dataset.values, VALUES)
        assert labels(dataset) == list(map(str, TIMES))


def test_json_lines_that_change_far_down_the_file(tmp_path):
    rows = [{"t": n, "x": n % 7} for n in range(20_010)]
    rows[-1] |= {"x": "NA", "y": 1.5}
    rows[-2]["x"] = 0.5
    dataset = read_text(tmp_path, "\n".join(map(json.dumps, rows)), "a.jsonl", columns="x,y")
    assert dataset.values[-2:].tolist() == [[0.5, 1.5], [0.5, 1.5]] and not dataset.observed[-1, 0]


def test_gluonts_series(tmp_path):
    rows = [{"start": "2020-01-01", "target": [n, "NaN", n + 2.5], "feat_static_cat": [n]} for n in range(3)]
    dataset = read_text(tmp_path, "\n".join(map(json.dumps, rows)), "data.json")
    assert dataset.columns == ["target"] and dataset.values.reshape(3, 3)[:, 2].tolist() == [2.5, 3.5, 4.5]
    assert len(dataset.series) == 3


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (json.dumps({"hourly": COLUMNS, "daily": COLUMNS}), "several tables: hourly, daily.*`sheet`"),
        ('{"x": 1}\n{"x": 2,}\n', "not valid JSON.*line 2"),
        ('{"error": "quota"}', "no table"),
        ("[" * 100_000, "nests too deeply"),
        ("[]", "no table"),
    ],
    ids=range(5),
)
def test_json_that_is_no_one_table(tmp_path, content, message):
    with pytest.raises(InputError, match=rf"a\.json.*{message}"):
        read_text(tmp_path, content, "a.json")


def test_json_beside_a_table_is_not_data(tmp_path):
    (tmp_path / "meta.json").write_text(JSON["records"])
    (tmp_path / "a.csv").write_text(csv_text())
    assert read(tmp_path).series == ["a"]


TSF = """# From the archive: café
@relation Sales
@attribute series_name string
@attribute state string
@attribute start_timestamp date
@frequency {}
@missing true
@data
T1:VIC:2020-01-31 00-00-00:1,2,?,4
T2:VIC:2019-11-01 00-00-00:5,6.5,7
"""


@pytest.mark.parametrize(
    ("frequency", "second"),
    [("monthly", "2020-02-01"), ("quarterly", "2020-04-01"), ("weekly", "2020-02-07"),
     ("half_hourly", "2020-01-31 00:30:00"), ("4_seconds", "2020-01-31 00:00:04")],
)  # fmt: skip
def test_tsf_has_a_series_on_each_line(tmp_path, frequency, second):
    dataset = read_text(tmp_path, TSF.format(frequency).encode("cp1252"), "a.tsf")
    assert (dataset.series, dataset.columns, labels(dataset)[1]) == (["T1", "T2"], ["value"], second)
    assert dataset.values.ravel().tolist() == [1, 2, 2, 4, 5, 6.5, 7] and not dataset.observed[2]
    again = read(tmp_path / "a.tsf", layout=read(tmp_path / "a.tsf", ReadOptions(inputs="state")).layout)
    assert again.columns == ["value", "state"]


def test_tsf_with_no_dates_and_with_faults(tmp_path):
    dataset = read_text(tmp_path, "@attribute series_name string\n@data\nA:3,1,2\nB:9,8\n", "a.tsf")
    assert dataset.series_bounds().tolist() == [0, 3, 5] and dataset.time_column is None
    for fault, message in (
        (("6.5", "six"), "line 10.*six"),
        (("T2:VIC", "T2"), "line 10: it has 2 attributes"),
    ):
        with pytest.raises(InputError, match=message):
            read_text(tmp_path, TSF.format("daily").replace(*fault), "a.tsf")


def test_ghcnh_codes_of_each_source(tmp_path):
    kept = [("0", 345), ("1", 343), ("U", 343), ("C", 313), ("A", ""), ("Null", 245), ("4", 223)]
    dropped = [
        ("S", 343),
        ("W", 223),
        ("1", 345),
        ("3", 345),
        ("U", 223),
        ("C", 413),
        ("ks", 343),
        ("5", 220),
    ]
    rows = [(n, *codes) for n, codes in enumerate(kept + dropped)]
    rows += [(speed, "", "") for speed in (9999, -9999, 999.9, 77)] + [(1, "", "")]
    lines = [f"X|2024-01-01T{hour:02}:00:00|1|1|{'|'.join(map(str, row))}" for hour, row in enumerate(rows)]
    header = "STATION|DATE|temperature|temperature_Quality_Code|"
    header += "wind_speed|wind_speed_Quality_Code|wind_speed_Source_Code"
    dataset = read_text(tmp_path, "\n".join([header, *lines]), "a.psv", missing_values="77")
    assert dataset.values[dataset.observed[:, 1], 1].tolist() == [*range(len(kept)), 1]
    assert dataset.repairs["values_flagged"] == len(dropped)


def test_isd_lite_years_join_by_the_station_in_their_names(tmp_path):
    for year, line in (
        (2020, "12 31 23   -15   -30 -9999   240    31"),
        (2021, "01 01 00    -5 -9999 10132     0     0"),
    ):
        content = f"{year} {line}     4     0 -9999\n".encode()
        (tmp_path / f"726430-14920-{year}.gz").write_bytes(gzip.compress(content))
    dataset = read(tmp_path)
    assert dataset.series == ["726430-14920"] and labels(dataset)[0] == "2020-12-31 23:00:00+00:00"
    assert dataset.values[dataset.observed].tolist() == [-1.5, -3, 3.1, -0.5, 1013.2, 0]


def test_a_known_format_is_named(tmp_path):
    (tmp_path / "pickle").write_bytes(pickle.dumps(FRAME))
    FRAME.to_stata(tmp_path / "Stata", version=118)
    FRAME.to_sql("t", connection := sqlite3.connect(tmp_path / "SQLite"))
    connection.close()
    (tmp_path / "web page").write_text("<!DOCTYPE html>\n<title>404</title>\n1,2\n3,4\n")
    (tmp_path / "LFS pointer").write_text("version https://git-lfs.github.com/spec/v1\nsize 12\n")
    with tarfile.open(tmp_path / "tar archive", "w:gz") as archive:
        archive.add(tmp_path / "pickle", "a")
    for path in tmp_path.iterdir():
        with pytest.raises(InputError, match=rf"{path.name} is .*{path.name}.*does not read it"):
            read(path)


def test_urls_are_read_as_paths_are(s3_server, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.setenv("INSTEP_CACHE", str(tmp_path))
    url, store = s3_server.bucket("series"), s3_server.filesystem()
    for site in "ab":
        store.pipe(f"{url}/sites/{site}.csv.gz", gzip.compress(csv_text().encode()))
        store.pipe(f"{url}/hive/site={site}/part-0.parquet", FRAME.to_parquet())
    store.pipe(dict(zip((f"{url}/a.cfg", f"{url}/a.dat"), record(), strict=True)))
    np.testing.assert_array_equal(read(f"{url}/sites/a.csv.gz").values, VALUES)
    assert (
        read(f"{url}/sites/").series
        == read(f"{url}/s*/?.csv.gz").series
        == read(f"{url}/hive").series
        == ["a", "b"]
    )
    assert len(read(f"{url}/a.cfg").values) == 300

    copies = {path: path.stat().st_ino for path in tmp_path.rglob("*.gz")}
    read(f"{url}/sites/")
    assert copies == {path: path.stat().st_ino for path in tmp_path.rglob("*.gz")}
    store.rm(f"{url}/sites/a.csv.gz")
    store.pipe(f"{url}/sites/b.csv.gz", gzip.compress(b"x\n1\n2\nthree\n"))
    with pytest.raises(InputError, match=rf"^{url}/sites/b.csv.gz, row 4"):
        read(f"{url}/sites/")
    for absent in (f"{url}/none.csv", f"{url}/*.nc", "s3://no-such-bucket/a.csv"):
        with pytest.raises(InputError, match="There is nothing at s3://"):
            read(absent)

    xr.Dataset.from_dataframe(FRAME.set_index("time")).to_zarr(f"{url}/field", consolidated=False)
    np.testing.assert_array_equal(read(f"{url}/field", ReadOptions(columns="temp,load")).values, VALUES)
    with pytest.raises(InputError, match=r"nowhere://a\.csv cannot be read"):
        read("nowhere://a.csv")


def test_the_secrets_in_a_url_are_neither_stored_nor_shown(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("INSTEP_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    caplog.set_level("INFO", "instep")
    waves().to_csv("a.csv", index=False)
    job = {"model": "linear", "lookback": 8, "horizon": 2, "threads": 1}
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=".")) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            place = f"127.0.0.1:{server.server_port}"
            url = f"http://me:hunter2@{place}/a.csv?X-Amz-Signature=hunter3"
            run = instep.train(url, out="run", **job)
            instep.backtest(url, folds=1, out="backtest", **job)
            assert run.evaluate(url).keys() == run.evaluate("a.csv").keys()
            with pytest.raises(InputError, match=r"nothing at http://\*\*\*@.*/b.csv\?\*\*\*\. Check"):
                read(url.replace("a.csv", "b.csv"))
        finally:
            server.shutdown()
    assert run.result["config"]["data"] == [f"http://***@{place}/a.csv?***"]
    assert [path for path in tmp_path.rglob("*") if path.is_file() and b"hunter" in path.read_bytes()] == []
    assert place in caplog.text and "hunter" not in caplog.text
    with pytest.raises(InputError, match="Give the whole URL"):
        run.evaluate()
