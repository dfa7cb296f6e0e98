"""One set of checks over every reader. A new reader needs a sample here, and fails until it has one."""

import gzip
import random

import h5py
import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
import xarray as xr
from scipy.io import savemat

from instep import InputError
from instep._data import Dataset, ReadOptions, forecast_table, read
from instep._data.readers import READERS, choose_readers
from instep._data.sources.files import find_sources

ROWS = 24
HOURS = np.datetime64("2020-01-01T00:00:00") + np.arange(ROWS) * np.timedelta64(1, "h")
TENTHS = np.random.default_rng(0).integers([-200, -300, 9900, 0], [300, 100, 10300, 200], (ROWS, 4))
VALUES = TENTHS / 10
GHCNH = ["temperature", "dew_point_temperature", "sea_level_pressure", "wind_speed"]


def lines(path, header, rows, separator=","):
    path.write_text("".join(separator.join(map(str, row)) + "\n" for row in [header, *rows]))
    return path


def table():
    return pa.table({"time": HOURS} | dict(zip("abcd", VALUES.T, strict=True)))


def csv(path):
    return lines(path, ["time", *"abcd"], [[hour, *row] for hour, row in zip(HOURS, VALUES, strict=True)])


def parquet(path):
    pq.write_table(table(), path, row_group_size=7)


def feather(path):
    pyarrow.feather.write_feather(table(), path)


def npy(path):
    with path.open("wb") as file:
        np.save(file, VALUES)


def npz(path):
    with path.open("wb") as file:
        np.savez_compressed(file, data=VALUES, time=HOURS)


def xlsx(path):
    book = openpyxl.Workbook()
    for row in [["time", *"abcd"], *([h, *r] for h, r in zip(HOURS.tolist(), VALUES.tolist(), strict=True))]:
        book.active.append(row)
    book.save(path)


def pmu():
    return {"f": VALUES[:, :2], "Vm": VALUES[:, 2:], "TimeStamps": np.arange(1, ROWS + 1)[:, None] / 50}


def mat5(path):
    savemat(path, {"PMU": pmu()}, appendmat=False, do_compression=True)


def mat73(path):
    with h5py.File(path, "w", userblock_size=512) as file:
        for name, value in pmu().items():
            file[f"PMU/{name}"] = value.T
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM")


def climate(path):
    (path / "202001").mkdir(parents=True)
    for name, values in (("wona_temp.csv", VALUES[:, :2]), ("wona_pressure.csv", VALUES[:, 2:])):
        rows = [[hour, *row] for hour, row in zip(HOURS, values, strict=True)]
        lines(path / "202001" / name, ["", 725030, 725020], rows)


def isd_line(time, tenths, station="72643014920", quality="1111", place="+43879-091253"):
    temperature, dew, pressure, wind = tenths
    return (
        f"0000{station}{time:%Y%m%d%H%M}7{place}FM-15+0200KLSE V0302605N{wind:04}{quality[3]}"
        f"2200059N0160935N5{temperature:+05}{quality[0]}{dew:+05}{quality[1]}{pressure:05}{quality[2]}\n"
    )


def isd(path):
    path.write_text("".join(map(isd_line, HOURS.tolist(), TENTHS)))


def global_hourly(path):
    header = ["STATION", "DATE", "LATITUDE", "LONGITUDE", "NAME", "REPORT_TYPE", "WND", "TMP", "DEW", "SLP"]
    rows = [
        ["01006099999", hour, 78.2, 22.8, "EDGEOYA, NO", "FM-12",
         f"240,1,N,{w:04},1", f"{t:+05},1", f"{d:+05},1", f"{p:05},1"]
        for hour, (t, d, p, w) in zip(HOURS, TENTHS, strict=True)
    ]  # fmt: skip
    lines(path, [f'"{name}"' for name in header], [[f'"{cell}"' for cell in row] for row in rows])


def ghcnh(path):
    header = ["Station_ID", "Year", "Month", "Day", "Hour", "Minute", *GHCNH, "temperature_Quality_Code"]
    lines(
        path,
        header,
        [["USW00014920", 2020, "01", "01", f"{h:02}", 53, *VALUES[h], 5] for h in range(ROWS)],
        "|",
    )


def ghcnh_parquet(path):
    columns = {
        "STATION": ["USW00014920"] * ROWS,
        "DATE": HOURS.astype(str),
        "temperature_Quality_Code": [None] * ROWS,
    }
    pq.write_table(pa.table(columns | dict(zip(GHCNH, VALUES.T.astype(str), strict=True))), path)


def isd_lite(path):
    rows = zip(HOURS.tolist(), TENTHS, strict=True)
    fields = ((hour, (t, d, p, 240, w, -9999, 0, -9999)) for hour, (t, d, p, w) in rows)
    path.write_text("".join(f"{hour:%Y %m %d %H}{('{:6}' * 8).format(*row)}\n" for hour, row in fields))


def field():
    return xr.Dataset({name: ("time", VALUES[:, n]) for n, name in enumerate("abcd")}, {"time": HOURS})


def netcdf3(path):
    field().to_netcdf(path, engine="scipy")


def netcdf5(path):
    field().to_netcdf(path, format="NETCDF3_64BIT_DATA", engine="netcdf4")


def netcdf4(path):
    field().to_netcdf(path, engine="netcdf4")


def json_lines(path):
    table().to_pandas().to_json(path, orient="records", lines=True, date_format="iso")


def json_columns(path):
    table().to_pandas().to_json(path, orient="split", date_format="iso")


def comtrade(path):
    channels = [f"{n},{name},,,V,1,0,0,-9999,9999,1,1,P" for n, name in enumerate("abcd", 1)]
    settings = ["s,d,2013", "4,4A,0D", *channels, "50", "1", f"600,{ROWS}", *["01/01/2020,00:00:00.0"] * 2]
    samples = [f"{n},," + ",".join(map(str, row)) for n, row in enumerate(VALUES, 1)]
    sections = ["--- file type: CFG ---", *settings, "ASCII", "1", "--- file type: DAT ASCII ---", *samples]
    path.write_text("\r\n".join(sections))


def tsf(path):
    series = (f"{name}:{','.join(map(str, column))}" for name, column in zip("abcd", VALUES.T, strict=True))
    path.write_text("\n".join(["@attribute series_name string", "@data", *series]))


WRITERS = [
    csv,
    parquet,
    feather,
    npy,
    npz,
    xlsx,
    mat5,
    mat73,
    climate,
    isd,
    global_hourly,
    ghcnh,
    ghcnh_parquet,
    isd_lite,
    netcdf3,
    netcdf4,
    netcdf5,
    json_lines,
    json_columns,
    comtrade,
]


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("formats")
    paths = {
        write: folder / f"sample{number}" for number, write in enumerate(WRITERS)
    }  # names that say nothing
    for write, path in paths.items():
        write(path)
    return paths


@pytest.fixture(params=WRITERS, ids=lambda write: write.__name__)
def sample(request, written):
    return written[request.param]


def copy_changed(sample, folder, change):
    """The sample with `change` made to the bytes of each of its files."""
    for path in sample.rglob("*.csv") if sample.is_dir() else [sample]:
        target = folder / path.relative_to(sample.parent)
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(change(path.read_bytes()))
    return folder / sample.name


def test_every_reader_has_a_sample(written, tmp_path):
    tsf(tmp_path / "one signal")  # which the checks below, of four signals, do not fit
    paths = [*written.values(), tmp_path / "one signal"]
    used = {choose_readers(find_sources([path])[0], "", ReadOptions())[0][0][0] for path in paths}
    assert used == set(READERS)


def test_reads_the_values_by_content_alone(sample):
    dataset = read(sample)
    np.testing.assert_array_equal(dataset.values, VALUES)
    assert dataset.values.dtype == np.float64 and dataset.observed is None
    assert dataset.segments.tolist() == [(0, 0, ROWS)]
    assert dataset.series_bounds().tolist() == [0, ROWS]
    assert forecast_table(dataset, {"x": np.zeros((1, 2))}).num_rows == 2


def test_gzip_changes_nothing(sample, tmp_path):
    assert read(copy_changed(sample, tmp_path, gzip.compress)).fingerprint() == read(sample).fingerprint()


def test_columns_are_chosen_by_name(sample):
    names = read(sample).columns
    dataset = read(sample, ReadOptions(columns=[names[2].upper(), names[0]]))
    np.testing.assert_array_equal(dataset.values, VALUES[:, [2, 0]])
    with pytest.raises(InputError, match=rf"{sample.name}.* no column 'absent'"):
        read(sample, ReadOptions(columns=["absent"]))


def test_the_cache_and_a_saved_copy_hold_the_same(sample, tmp_path, monkeypatch):
    monkeypatch.setenv("INSTEP_CACHE", str(tmp_path))
    dataset = read(sample)
    dataset.save(tmp_path / "saved")
    assert read(sample, ReadOptions(cache="always")).describe() == dataset.describe()
    assert Dataset.open(tmp_path / "saved").describe() == dataset.describe()


@pytest.mark.parametrize(
    "change",
    [lambda content: b"", lambda content: content[:-17], lambda content: gzip.compress(content)[:-30]],
    ids=["empty", "truncated", "truncated gzip"],
)
def test_a_cut_file_is_named(sample, tmp_path, change):
    with pytest.raises(InputError, match=sample.name):
        read(copy_changed(sample, tmp_path, change))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_damage_gives_finite_data_or_an_input_error(sample, tmp_path, written):
    if sample in (written[mat73], written[feather], written[netcdf4], written[netcdf5]):
        pytest.skip("these formats' libraries trust their offsets")
    rng = random.Random(0)

    def damage(content):
        at = rng.randrange(len(content))
        noise = rng.choice([rng.randbytes(3), b'"', b"\n", b",", b"-", b" ", b"9" * 12, b"e", b""])
        return content[:at] + noise + content[at + rng.choice([0, len(noise), 9]) :]

    for _ in range(30):
        try:
            assert np.isfinite(read(copy_changed(sample, tmp_path, damage)).values).all()
        except InputError as error:
            assert sample.name in str(error)
