"""What is particular to grid scenarios, NOAA's files, climate folders and graphs."""

from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import scipy.io
import scipy.sparse

from instep import InputError
from instep._data import ReadOptions, read
from instep._data.readers import matlab
from instep._data.readers.graph_files import read_graph
from instep._data.sources.files import Source
from tests.data.samples import labels, read_text
from tests.data.test_reader_contract import climate, isd_line

PATH = np.array([[1.0, 1, 0], [1, 1, 1], [0, 1, 1]])


def test_real_scenarios_and_their_three_sources_of_one_graph(real_data):
    folder = real_data / "grid"
    dataset = read(folder / "scenarios")
    pmu = scipy.io.loadmat(folder / "scenarios/scenario10/PMUData.mat", simplify_cells=True)["PMU"]
    np.testing.assert_array_equal(dataset.values[-300:], np.hstack([pmu["f"], pmu["Vm"]]))
    assert dataset.series == [f"scenario{number}" for number in range(1, 11)]
    assert (dataset.step_seconds, dataset.features, dataset.adjacency.sum()) == (0.02, 2, 68 + 2 * 83)
    for name in ("grid_graph.csv", "TopologyData68.mat"):
        given = read(folder / "scenarios/scenario1", ReadOptions(graph=folder / name))
        np.testing.assert_array_equal(given.adjacency, dataset.adjacency)
    assert dataset.with_columns(["f_1", "f_2", "f_3"]).adjacency.tolist() == PATH.tolist()
    assert dataset.with_columns(["f_1", "Vm_2"]).adjacency is None


def test_a_mat_file_with_no_pmu(real_data):
    with pytest.raises(InputError, match=r"SCADAData\.mat has no struct PMU: it holds .*SCADA"):
        read(real_data / "grid/SCADAData.mat")


def test_a_file_that_matlab_itself_wrote_as_hdf5():
    path = Path(scipy.io.__file__).parent / "matlab/tests/data/testhdf5_7.4_GLNX86.mat"
    if not path.exists():
        pytest.skip("SciPy was installed without its test data")
    found = matlab.load(Source(path).peek(), ["testdouble"])["testdouble"]
    np.testing.assert_allclose(found, np.arange(9)[None] * np.pi / 4)


def test_only_buses_with_a_pmu_are_columns_and_nodes(tmp_path):
    values = np.arange(12.0).reshape(4, 3)
    scenario = {"PMU": {"f": values, "Vm": -values}, "fmeas_con": [[1, 1, 0.1], [2, 3, 0.1]]}
    scipy.io.savemat(tmp_path / "PMUData.mat", scenario)
    np.save(tmp_path / "graph.npy", PATH)
    dataset = read(tmp_path, ReadOptions(graph=tmp_path / "graph.npy"))
    assert dataset.columns == ["f_1", "f_3", "Vm_1", "Vm_3"] and dataset.values[1].tolist() == [3, 5, -3, -5]
    assert dataset.adjacency.tolist() == [[1, 1], [1, 1]]  # joined through bus 2


@pytest.mark.parametrize(
    "content",
    ["from,to,cost\n0,1,352.6\n2,1,1\n", "0 1\n1 2\n", "\ufeffFrom;To;Cost\r\n0;1;1,5\r\n\r\n1;2;1\r\n",
     "0,1,0\n1,0,1\n0,1,0\n", "# 2 lines\nGrid,2024\n,Note,To,From,Cost\n,new,1,0,$1\n,,1,2,\n```\n",
     "source,target\n0,1\n1,2\n"],
)  # fmt: skip
def test_graphs_as_text(tmp_path, content):
    (tmp_path / "graph").write_text(content, encoding="utf-8")
    np.testing.assert_array_equal(read_graph(tmp_path / "graph"), PATH)


def test_a_sparse_graph_gives_a_table_its_features(tmp_path):
    scipy.io.savemat(tmp_path / "graph.mat", {"A": scipy.sparse.csc_matrix(np.triu(PATH, 1))})
    dataset = read(np.ones((4, 6)), ReadOptions(graph=tmp_path / "graph.mat"))
    assert (dataset.features, dataset.adjacency.tolist()) == (2, PATH.tolist())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("from,to\n0,1\n1,2\n", "3 nodes, and .* has 4 columns"),
        ("from,to\n0,1\n1,b\n", "row 3: '1,b'"),
        ("from,to\nn/a,1\n1,3\n", "row 2: 'n/a,1'"),
        (",1,1\n1,3,1\n", "row 1: ',1,1'"),
        ("from,to\n0,-1\n", "Number nodes from 0"),
        ("from,to\n0,99999999999\n", "the limit is 10,000"),
        ("from,to,weight\n0,1,-2\n", "weight -2"),
        ("", "no edges"),
    ],
)
def test_a_graph_that_does_not_fit(tmp_path, content, message):
    (tmp_path / "graph.csv").write_text(content)
    with pytest.raises(InputError, match=rf"graph\.csv.*{message}"):
        read(np.ones((5, 4)), ReadOptions(graph=tmp_path / "graph.csv"))


@pytest.mark.parametrize("name", ["010060-99999-2014", "035480-99999-1943", "726430-14920-2015"])
def test_real_isd_files_give_the_hourly_means_that_pandas_does(real_data, name):
    path = real_data / "noaa-isd" / name
    fields = {"temperature": (87, 92), "dew_point": (93, 98), "pressure": (99, 104), "wind_speed": (65, 69)}
    lines = pd.Series(path.read_text().splitlines())
    frame = pd.DataFrame(
        {
            column: lines.str[a:b]
            .astype(int)
            .where(~lines.str[a:b].str.fullmatch(r"\+?9+") & ~lines.str[b].isin([*"2367"]))
            / 10
            for column, (a, b) in fields.items()
        }
    )
    expected = frame.groupby(lines.str[15:25]).mean().dropna(how="all").dropna(how="all", axis=1)
    dataset = read(path)
    assert (dataset.series, dataset.columns, dataset.step_seconds) == ([name[:12]], list(expected), 3600)
    seen = np.ones(dataset.values.shape, bool) if dataset.observed is None else dataset.observed
    np.testing.assert_allclose(np.where(seen, dataset.values, np.nan)[seen.any(axis=1)], expected)


def test_a_bad_isd_line_is_named(tmp_path):
    line = isd_line(datetime(2020, 1, 1), (1, 2, 3, 4))
    with pytest.raises(InputError, match="line 3: positions 88 to 92 hold '\\+0x01'"):
        read_text(tmp_path, line + "\n" + line.replace("+0001", "+0x01"), "station")


def test_ghcnh_quality_depends_on_the_source(tmp_path):
    codes = [("1", 343), ("5", 343), ("5", 223), ("7", 343), ("s", 343), ("A", 343), ("", "")]
    rows = [
        f"X|2024-01-01T0{hour}:00:00|{hour}|{code}|{source}\n" for hour, (code, source) in enumerate(codes)
    ]
    header = "STATION|DATE|temperature|temperature_Quality_Code|temperature_Source_Code\n"
    dataset = read_text(tmp_path, header + "".join(rows), "station.psv")
    assert (
        dataset.observed.ravel().tolist() == [1, 1, 0, 0, 0, 1, 1] and dataset.repairs["values_flagged"] == 3
    )


def test_isd_lines_with_old_line_ends_and_wide_characters(tmp_path):
    lines = [isd_line(datetime(2020, 1, 1, hour), (hour, 2, 3, 4)).rstrip() for hour in range(3)]
    content = "".join(f"{line[:52]}\u00a0{line[53:]}\r" for line in lines)
    assert read_text(tmp_path, content, "station").values[:, 0].tolist() == [0, 0.1, 0.2]


@pytest.mark.parametrize("times", [("13.01.2024 00:00", "13.01.2024 01:20"), ("45304", "45304,0555556")])
def test_a_noaa_table_that_a_spreadsheet_saved_again(tmp_path, times):
    header = "La Crosse;;;\nStation ID;Date;Temperature;Temperature Quality Code\n"
    dataset = read_text(tmp_path, f"{header}X;{times[0]};5,2;1\nX;{times[1]};-1,5;1\nTotal;;3,7;2\n")
    assert (dataset.kind, dataset.values.tolist()) == ("noaa", [[5.2], [-1.5]])
    assert labels(dataset) == ["2024-01-13 00:00:00+00:00", "2024-01-13 01:00:00+00:00"]


def test_stations_become_the_nodes_of_a_graph(tmp_path):
    for number in range(8):
        hours = [datetime(2020, 1, 1) + timedelta(hours=hour) for hour in range(20 if number < 7 else 10)]
        place = f"+40000{10_000 * number:+07}"
        lines = [
            isd_line(hour, (number, 0, 10000, hour.hour), f"00000{number}99999", place=place)
            for hour in hours
        ]
        for half in (0, 1):  # as a station's years are
            (tmp_path / f"{number}-{half}").write_text("".join(lines[half::2]))
    assert len(read(tmp_path).series) == 8
    dataset = read(tmp_path, ReadOptions(graph="nearest"))
    assert (dataset.values.shape, dataset.features) == ((20, 4 * 7), 4) and "000007-99999" in dataset.notes[
        -1
    ]
    assert dataset.values[3, :7].tolist() == [number / 10 for number in range(7)]
    assert dataset.adjacency[0].tolist() == [1, 1, 1, 1, 1, 0, 0]
    np.testing.assert_array_equal(read(tmp_path, ReadOptions(columns=dataset.columns)).values, dataset.values)


def test_climate_tables_are_paired_by_station_and_time(tmp_path):
    climate(tmp_path)
    expected = read(tmp_path)
    assert expected.columns == [
        "temperature_725030",
        "temperature_725020",
        "pressure_725030",
        "pressure_725020",
    ]
    path = tmp_path / "202001/wona_pressure.csv"
    pd.read_csv(path, index_col=0).iloc[::-1, ::-1].to_csv(path)
    assert read(tmp_path).fingerprint() == expected.fingerprint()
    path.unlink()
    with pytest.raises(InputError, match=r"202001 has wona_temp\.csv but no wona_pressure\.csv"):
        read(tmp_path)


def test_parquets_own_conformance_files_are_read_or_refused_clearly(real_data):
    for path in (real_data / "parquet").glob("*.parquet"):
        try:
            assert np.isfinite(read(path, ReadOptions(time_column="none", series_column="none")).values).all()
        except InputError as error:
            assert f"{path} has no numeric column" in str(error)
    path = real_data / "parquet/int32_decimal.parquet"
    assert read(path).values.ravel().tolist() == [float(cell) for cell in pq.read_table(path)[0].to_pylist()]
