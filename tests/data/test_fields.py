"""NetCDF, Zarr, GRIB and xarray objects, beside what xarray and netCDF4 make of them."""

import sys

import netCDF4
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import instep
from instep import InputError
from instep._cli.main import main
from instep._data import Dataset, ReadOptions, as_frame, forecast_table, read, write_forecast
from instep._data.storing import cache
from tests.data.samples import labels

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata", "ignore:saving variable")


def grid(times=None, names=("tas",)):
    times = pd.date_range("2020-01-01", periods=30, freq="6h") if times is None else times
    rng = np.random.default_rng(0)
    variables = {
        name: (("time", "lat", "lon"), rng.normal(280, 5, (len(times), 2, 3)).round(2), {"units": "K"})
        for name in names
    }
    lat = ("lat", np.float32([60, -0.1]), {"units": "degrees_north"})
    return xr.Dataset(variables, {"time": times, "lat": lat, "lon": [0, 10.5, 349.5]})


def stations():
    values = np.random.default_rng(0).normal(size=(3, 20))
    coordinates = {
        "time": pd.date_range("2020-01-01", periods=20),
        "name": ("n", np.array([b"Oslo", b"Bern", b"Rome"]), {"cf_role": "timeseries_id"}),
        "lat": ("n", [59.9, 46.9, 41.9]),
    }
    return xr.Dataset({"rain": (("n", "time"), values, {"units": "mm"})}, coordinates)


def saved(data, path, **options):
    data.to_zarr(path, **options) if path.suffix == ".zarr" else data.to_netcdf(path, **options)
    return path


def real(dataset):
    return dataset.values if dataset.observed is None else np.where(dataset.observed, dataset.values, np.nan)


def repeated(dataset, horizon=3):
    """The last rows as a forecast, with a quantile."""
    rows = dataset.series_bounds()[1:, None] - np.arange(horizon, 0, -1)
    columns = {name: dataset.values[rows, place] for place, name in enumerate(dataset.columns)}
    return forecast_table(dataset, columns | {f"{name}_q0.1": own - 1 for name, own in columns.items()})


@pytest.mark.parametrize(
    ("name", "options"),
    [("a.nc", {}), ("a.nc", {"engine": "scipy"}), ("a.zarr", {"zarr_format": 2}), ("a.zarr", {}), (None, {})],
)
def test_each_cell_of_each_variable_is_a_column(tmp_path, name, options):
    data = grid(names=("tas", "ts"))
    data["ts"] = data.ts.transpose("lon", "time", "lat")
    data["height"], data["qc"] = (
        data.tas[0].drop_vars("time"),
        (data.tas > 0).assign_attrs(flag_values=[0, 1]),
    )
    dataset = read(saved(data, tmp_path / name, **options) if name else data)
    assert dataset.columns[:6] == [
        f"tas_{lat}_{lon}" for lat in ("60N", "0.1S") for lon in ("0E", "10.5E", "10.5W")
    ]
    assert dataset.ignored == {"height": "does not vary with time", "qc": "quality flags"}
    assert (dataset.kind, dataset.step_seconds, labels(dataset)[1]) == ("field", 21600, "2020-01-01 06:00:00")
    for variable in ("tas", "ts"):
        maps = dataset.field.spread(variable, dataset.columns, dataset.values)
        np.testing.assert_array_equal(maps, data[variable].transpose("time", ...))
    np.testing.assert_allclose(
        dataset.field.area_weights(dataset.columns)[[0, 3, 6, 7]], [0.5, 1, 0.5, 1], 1e-5
    )
    dataset.save(tmp_path / "saved")
    assert Dataset.open(tmp_path / "saved").field == dataset.field


@pytest.mark.parametrize("fill", [None, -1])
def test_packed_missing_and_invalid_values_are_as_netcdf4_masks_them(tmp_path, fill):
    with netCDF4.Dataset(tmp_path / "a.nc", "w") as file:
        file.createDimension("time"), file.createDimension("x", 2)
        file.createVariable("time", "f4", "time").units = "days since 1990-1-1 0:0:0 -6:00"
        file["time"][:] = np.arange(20) / 24
        for name, limits in (("free", {}), ("bounded", {"valid_range": np.int16([5, 350])})):
            variable = file.createVariable(name, "i2", ("time", "x"), fill_value=fill)
            variable.setncatts({"scale_factor": 0.1, "add_offset": 250.0} | limits)
            variable[:8], variable[9:, 0] = 250 + np.arange(16).reshape(8, 2), np.arange(11) + 280
            variable[8:, 1] = 260
        expected = np.hstack([file[name][:].filled(np.nan) for name in ("free", "bounded")])
    dataset = read(tmp_path / "a.nc")
    np.testing.assert_allclose(real(dataset), expected)
    assert labels(dataset)[::19] == ["1990-01-01 06:00:00", "1990-01-02 01:00:00"]
    assert "times_moved" not in dataset.repairs and "6 values of bounded outside" in dataset.notes[-1]


@pytest.mark.parametrize("calendar", ["standard", "noleap", "360_day", "all_leap", "julian"])
@pytest.mark.parametrize("freq", ["6h", "D", "ME", "mid-month", "YS"])
def test_a_forecast_is_written_in_the_datas_calendar(tmp_path, calendar, freq):
    def span(freq):
        return xr.date_range("2400-02-20", periods=41, freq=freq, calendar=calendar, use_cftime=True)

    times = span(freq)[:40] if freq != "mid-month" else span("MS")[:-1] + np.diff(span("MS")) / 2
    data = grid(times)
    data.tas[:, 0, 1] = np.nan  # at sea
    dataset = read(saved(data.isel(time=slice(None, 30)), tmp_path / "a.nc"))
    assert len(dataset.columns) == 5 and not dataset.repairs
    assert read(data.isel(time=slice(None, 30))).describe()["end"] == dataset.describe()["end"]
    year = {"standard": 7, "noleap": 365, "360_day": 360, "all_leap": 366, "julian": 365}[calendar]
    assert dataset.season == {"6h": 4, "D": year, "YS": None}.get(freq, 12)
    write_forecast(repeated(dataset, 10), dataset, tmp_path / "next.nc")
    forecast = xr.load_dataset(tmp_path / "next.nc", decode_times=xr.coders.CFDatetimeCoder(use_cftime=True))
    assert list(map(str, forecast.time.values)) == list(map(str, times[30:]))
    np.testing.assert_array_equal(forecast.tas, data.tas[20:30])
    np.testing.assert_array_equal(forecast["tas_q0.1"], data.tas[20:30] - 1)
    np.testing.assert_allclose(forecast.lat, data.lat)
    assert forecast["tas_q0.1"].units == "K" and forecast.lat.units == "degrees_north"


def test_times_that_xarray_does_not_decode():
    def times(values, units):
        return read(grid(np.arange(4)).assign_coords(time=("time", values, {"units": units})))

    months = times([0.5, 1.5, 2.5, 3.5], "months since 1960-01-01")
    assert labels(months)[:2] == ["1960-01-16 12:00:00", "1960-02-15 12:00:00"] and months.season == 12
    assert labels(times([0, 1, 2, 3], "years since 1850-07-01"))[3] == "1853-07-01"
    assert labels(times(17067072 + 24 * np.arange(4.0), "hours since 1-1-1 00:00:0.0"))[0] == "1948-01-01"
    assert times(np.float32([0.1, 0.2, 0.3, 0.4]), "hours").step_seconds == pytest.approx(360, rel=1e-12)


def test_times_as_text_in_a_zone_or_absent():
    hours, values = pd.date_range("2024-03-31", periods=5, freq="h"), np.arange(5.0) ** 2
    text = xr.Dataset(
        {"T2": ("Time", values), "Times": ("Time", hours.strftime("%Y-%m-%d_%X").values.astype("S"))}
    )
    assert labels(read(text)) == list(map(str, hours))
    zoned = hours.tz_localize("UTC").tz_convert("Europe/Berlin")
    assert labels(read(xr.DataArray(values, {"time": zoned}))) == list(map(str, zoned))
    assert read(xr.DataArray(values)).values.ravel().tolist() == values.tolist()


def test_stations_are_series_however_they_are_stored(tmp_path):
    data = stations()
    flat = {
        "rain": ("obs", data.rain.values.ravel()),
        "time": ("obs", np.tile(data.time, 3)),
        "name": data.name,
    }
    contiguous = xr.Dataset(flat | {"count": ("n", [20] * 3, {"sample_dimension": "obs"})})
    indexed = xr.Dataset(flat | {"of": ("obs", np.repeat([0, 1, 2], 20), {"instance_dimension": "n"})})
    padded = data.rename(time="obs").pad(obs=(0, 2))
    padded = padded.assign_coords(time=padded.obs.broadcast_like(padded.rain)).drop_vars("obs")
    for number, stored in enumerate(
        (data, data.transpose(), contiguous, indexed.isel(obs=slice(None, None, -1)), padded)
    ):
        dataset = read(saved(stored, tmp_path / f"{number}.nc"))
        assert (dataset.series, dataset.columns) == (["Bern", "Oslo", "Rome"], ["rain"])
        np.testing.assert_array_equal(dataset.values.reshape(3, 20), data.rain[[1, 0, 2]])
    forecast = as_frame(repeated(read(data)), data, read(data))
    assert forecast.name.values.tolist() == ["Oslo", "Bern", "Rome"] and forecast.lat[0] == 59.9
    np.testing.assert_array_equal(forecast.rain.T, data.rain[:, -3:])
    assert len(read(data, ReadOptions(series_column="none")).columns) == 3


def test_a_file_for_each_station_and_one_for_each_run(tmp_path):
    data = stations()
    for number in range(3):
        saved(data.isel(n=number, time=slice(6 * number, 6 * number + 6)), tmp_path / f"station{number}.nc")
        saved(data + number, tmp_path / f"run{number}.nc")
    assert read(tmp_path / "station*").series == ["Bern", "Oslo", "Rome"]
    for files, shape in (("station*", (9, 3)), ("run*", (3, 3, 3))):
        dataset = read(tmp_path / files)
        assert not dataset.repairs and as_frame(repeated(dataset), data, dataset).rain.shape == shape
    with pytest.raises(InputError, match="two series with the name 'Oslo'"):
        read(data.isel(n=[0, 0, 1]))


def test_files_may_divide_a_field_by_time_and_by_variable(tmp_path):
    data = grid(names=("pr", "tas"))
    for name in data:
        for number, rows in enumerate((slice(20, 30), slice(0, 19), 19)):
            saved(data[[name]].isel(time=rows), tmp_path / f"{name}{number}.nc")
    (tmp_path / "notes.csv").write_text("a,b\n1,2\n")
    assert read(tmp_path).fingerprint() == read(data).fingerprint()
    assert read(tmp_path, ReadOptions(columns="TAS")).fingerprint() == read(data.tas).fingerprint()


def test_members_of_an_ensemble_are_series(tmp_path):
    for number in range(2):
        saved(grid() + number, tmp_path / f"r{number}.nc")
    dataset = read(tmp_path)
    assert dataset.series == ["r0", "r1"] and as_frame(repeated(dataset), grid(), dataset).tas.shape == (
        3,
        2,
        2,
        3,
    )
    members = xr.concat([grid(), grid() + 1], "member")
    assert read(members, ReadOptions(series_column="member")).fingerprint() == dataset.fingerprint()


def test_new_rows_are_matched_by_their_coordinates():
    trained = read(grid())
    turned = grid().isel(lat=[1, 0]).assign_coords(lon=[0, 10.5, -10.5])
    np.testing.assert_array_equal(read(turned, layout=trained.layout).values, trained.values)
    with pytest.raises(InputError, match="tas_60N_0E"):
        read(grid().assign_coords(lat=[-60, -0.1]), layout=trained.layout)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data.assign(tas=data.tas.assign_attrs(units="degC")), r"tas \(K\).*tas \(degC\)"),
        (lambda data: data.assign_coords(lon=[1, 2, 3]), "different grids"),
        (lambda data: data.convert_calendar("noleap"), "mixes the calendars noleap and standard"),
        (lambda data: data.isel(time=0, drop=True), "b.nc has no time axis. Its dimensions are lat, lon"),
    ],
)
def test_files_that_do_not_belong_together(tmp_path, change, message):
    saved(grid().isel(time=slice(0, 15)), tmp_path / "a.nc")
    saved(change(grid().isel(time=slice(15, 30))), tmp_path / "b.nc")
    with pytest.raises(InputError, match=message):
        read(tmp_path)


def test_forecasts_from_several_starts_are_not_averaged():
    data = grid().expand_dims(step=pd.to_timedelta([0, 6, 12], "h"), axis=1)
    data = data.assign_coords(valid_time=data.time + data.step)
    with pytest.raises(InputError, match="series_column='time'"):
        read(data)
    assert len(read(data, ReadOptions(series_column="time")).series) == 30
    assert labels(read(data.isel(time=[0, 3, 6]))) == labels(read(grid()))[:9]


def test_a_grid_past_the_limit_is_refused_unread(tmp_path):
    with netCDF4.Dataset(tmp_path / "a.nc", "w") as file:
        for name, size in (("time", 10**6), ("y", 721), ("x", 1440)):
            file.createDimension(name, size)
        file.createVariable("t", "f4", ("time", "y", "x"), zlib=True)
        file.createVariable("strip", "f4", ("time", "x"), zlib=True)
    with pytest.raises(InputError, match=r"1,039,680 cells.*100,000.*coarsen"):
        read(tmp_path / "a.nc")
    with pytest.raises(InputError, match="expands to more than"):
        read(tmp_path / "a.nc", ReadOptions(columns="strip"))


def test_a_large_field_goes_to_disk_though_its_file_is_small(tmp_path, monkeypatch):
    monkeypatch.setenv("INSTEP_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "usable_memory", lambda: 1 << 28)
    data = xr.Dataset({"v": (("time", "x"), np.add.outer(np.arange(2500), np.arange(1000)).astype("i2"))})
    store = saved(data, tmp_path / "a.zarr")
    for source in (data, store):
        values = read(source).values
        assert isinstance(values.base, np.memmap) and np.array_equal(values, data.v)
    assert len(list((tmp_path / "cache").rglob("values.npy"))) == 1
    (data + 1).to_zarr(store, mode="r+")
    assert read(store).values[0, 0] == 1


def test_grib(tmp_path):
    writer = pytest.importorskip("cfgrib.xarray_to_grib")
    data = grid(names=("t",)).rename(lat="latitude", lon="longitude")
    data = data.assign_coords(
        latitude=[60.0, 50.0], longitude=[0.0, 10.0, 20.0], time=data.time.astype("M8[ns]")
    )
    with (tmp_path / "a.grib").open("wb") as file:
        writer.canonical_dataarray_to_grib(data.t, file)
    dataset = read(tmp_path / "a.grib")
    np.testing.assert_allclose(dataset.values, data.t.values.reshape(30, 6), atol=0.01)
    assert labels(dataset) == labels(read(data)) and [path.name for path in tmp_path.iterdir()] == ["a.grib"]
    write_forecast(repeated(dataset), dataset, tmp_path / "next.nc")
    assert xr.load_dataset(tmp_path / "next.nc").t.shape == (3, 2, 3)
    (tmp_path / "a.grib").write_bytes((tmp_path / "a.grib").read_bytes()[:-20])
    with pytest.raises(InputError, match=r"a\.grib is a truncated"):
        read(tmp_path / "a.grib")


def test_a_month_of_era5(real_data):
    path = real_data / "field/era5-t2m-uk-2019-03.nc"
    dataset = read(path)
    np.testing.assert_array_equal(dataset.values.reshape(744, 33, 49), xr.load_dataset(path).t2m)
    assert (dataset.columns[0], dataset.step_seconds, dataset.season) == ("t2m_58N_10W", 3600, 24)


@pytest.mark.parametrize(
    ("name", "module", "extra"), [("a.nc", "netCDF4", "netcdf"), ("a.grib2", "cfgrib", "grib")]
)
def test_a_reader_that_is_not_installed_names_its_extra(tmp_path, monkeypatch, name, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    (tmp_path / name).write_bytes(b"\0" * 64)
    with pytest.raises(InputError, match=rf"{name} needs the package {module}.*\.\[{extra}\]"):
        read(tmp_path / name)


@pytest.mark.slow
def test_a_field_is_forecast_from_the_command_line_and_from_python(tmp_path):
    times = xr.date_range("2000-01-01", periods=244, freq="6h", calendar="360_day", use_cftime=True)
    data = grid(times, names=("tas", "ps", "pr"))
    data["tas"] = data.tas.copy(data=data.tas[0].values + np.sin(np.arange(244) * np.pi / 2)[:, None, None])
    past, run = saved(data.isel(time=slice(0, 240)), tmp_path / "a.nc"), tmp_path / "run"
    flags = "--target tas --past ps --model linear --lookback 8 --horizon 4 --ranks 1 --interval 0.8"
    assert not main(
        ["forecast", str(past), *flags.split(), "--run", str(run), "--out", str(tmp_path / "next.nc")]
    )
    written = xr.load_dataset(tmp_path / "next.nc")
    assert list(written) == ["tas", "tas_lower", "tas_upper"] and written.tas.units == "K"
    xr.testing.assert_allclose(written.tas, data.tas[240:], rtol=0, atol=0.05)
    xr.testing.assert_allclose(instep.load(run).predict(xr.load_dataset(past), interval=0.8), written)


def test_a_table_is_not_written_as_netcdf(tmp_path):
    dataset = read(np.arange(10.0))
    with pytest.raises(InputError, match=r"is a table.*\.csv"):
        write_forecast(repeated(dataset), dataset, tmp_path / "next.nc")
