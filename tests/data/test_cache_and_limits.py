import gzip
import json
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from instep import InputError
from instep._data import Dataset, ReadOptions, limits, read, reading
from tests.data.samples import VALUES, csv_text, read_text, timed

CACHED = ReadOptions(cache="always")


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("INSTEP_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache/series"


def test_data_is_converted_once_and_again_when_it_changes(tmp_path, cache, monkeypatch):
    conversions, convert = [], reading._read_files
    monkeypatch.setattr(reading, "_read_files", lambda *args: conversions.append(1) or convert(*args))
    (path := tmp_path / "data.csv").write_text(timed(range(3), [1, 2, 3]))
    with ThreadPoolExecutor(3) as pool:
        old, *_ = pool.map(lambda _: read(path, CACHED), range(3))
    assert len(conversions) == 1 and isinstance(old.values.base, np.memmap)

    before = path.stat()
    path.write_text(timed(range(3), [1, 2, 4]))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert read(path, CACHED).values[-1] == 4 and old.values[-1] == 3
    (stored,) = cache.rglob("values.npy")
    stored.write_bytes(b"damaged")
    assert read(path, CACHED).values[-1] == 4 and len(conversions) == 3


def test_a_failed_conversion_leaves_no_data(tmp_path, cache):
    with pytest.raises(InputError, match="not a number"):
        read_text(tmp_path, timed(range(4), [1, 2, 3, "x"]), cache="always")
    assert not list(cache.rglob("*.npy"))


@pytest.mark.slow
def test_data_larger_than_the_memory_allowed(tmp_path, cache):
    rows, width, allowed = 50_000, 1000, 300 << 20
    block = np.random.default_rng(0).integers(100, size=(500, width)).astype(np.int8)
    np.save(tmp_path / "large.npy", np.tile(block, (rows // 500, 1)))
    program = f"""
import resource, sys
resource.setrlimit(resource.RLIMIT_DATA, ({allowed}, {allowed}))
from instep._cli.main import main
sys.exit(main(["inspect", {str(tmp_path / "large.npy")!r}, "--json"]))
"""
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1", "ARROW_DEFAULT_MEMORY_POOL": "system"}
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr
    (stored,) = cache.rglob("values.npy")
    assert stored.stat().st_size > allowed
    stored.unlink()
    np.testing.assert_allclose(list(json.loads(done.stdout)["mean"].values()), block.mean(axis=0))


def test_a_later_format_is_refused(tmp_path):
    read(VALUES).save(tmp_path)
    described = tmp_path / "dataset.json"
    described.write_text(json.dumps(json.loads(described.read_text()) | {"format": 99}))
    with pytest.raises(InputError, match="format 99"):
        Dataset.open(tmp_path)


def test_a_file_that_expands_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "ANY_EXPANSION_BYTES", 1 << 20)
    with pytest.raises(InputError, match=r"data\.csv\.gz expands to more than 250 times"):
        read_text(tmp_path, gzip.compress(b"a,b\n" + b"1,2\n" * 2_000_000), "data.csv.gz")
    np.savez_compressed(tmp_path / "zeros.npz", np.zeros(1 << 19))
    with pytest.raises(InputError, match=r"zeros\.npz expands"):
        read(tmp_path / "zeros.npz")


def test_endless_lines_and_turned_tables_are_refused(tmp_path):
    with pytest.raises(InputError, match="line of more than 8 MiB"):
        read_text(tmp_path, b"1" * (20 << 20))
    with pytest.raises(InputError, match="200,001 columns"):
        read_text(tmp_path, b"1," * 200_000 + b"1\n")


def test_a_gap_too_long_to_fill_is_refused_before_it_is(tmp_path):
    with pytest.raises(InputError, match=r"needs .* GB"):
        read_text(tmp_path, timed([0, 1, 2, 3, 10**13]), max_gap=10**14)


def test_pickles_are_never_loaded(tmp_path):
    np.save(tmp_path / "objects.npy", np.array([{}, 1], object))
    with pytest.raises(InputError, match="pickled"):
        read(tmp_path / "objects.npy")
    with pytest.raises(InputError, match="is a Python pickle"):
        read_text(tmp_path, pickle.dumps([1, 2]), "list.npy")


@pytest.mark.parametrize(
    ("name", "message"), [("absent.csv", "does not exist"), ("*.x", "no file matches"), ("", "no files")]
)
def test_paths_that_hold_nothing(tmp_path, name, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path / name)


def test_inspect_prints_json_alone_and_loads_neither_pandas_nor_torch(tmp_path):
    (path := tmp_path / "data.csv").write_text(
        csv_text(";", time="{:%d.%m.%Y %H:%M}".format) + "15.03.2024 20:00;NA;7\n"
    )
    program = f"""
import sys
from instep._cli.main import main
main(["inspect", {str(path)!r}, "--json", "--max-gap", "99"])
assert not {{"pandas", "torch", "scipy"}} & set(sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    assert (found["series"], found["rows"], found["step_seconds"], found["missing"]) == (1, 59, 7200, 37)
    assert found["mean"]["temp"] == pytest.approx(VALUES[:, 0].mean()) and "Filled 18 rows" in done.stderr


def test_inspect_reads_a_pipe_and_shows_what_was_done(instep_command):
    shown = instep_command("inspect", "/dev/stdin", input=timed([0, 1, 1, 2, 4])).stdout
    assert "Averaged 1 row" in shown and "Filled 1 row" in shown and "every 1 second" in shown
