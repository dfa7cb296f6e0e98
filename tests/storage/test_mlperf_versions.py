"""What versions 2.0 and 3.0 of MLPerf Storage ask for. The figures are those of its workload files."""

import json
from pathlib import Path

import h5py
import numpy as np
import pytest
from PIL import Image

from instep import InputError
from instep._cli.main import main
from instep._storage.stores.local import LocalStore
from instep._storage.stores.reader import Damaged
from instep._storage.workloads.configure import configure
from tests.storage import small


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def storage(*words):
    return main(["storage", *map(str, words)])


def read(path):
    return json.loads(Path(path).read_text())


@pytest.mark.parametrize(
    ("name", "accelerator", "published"),
    [
        ("retinanet", "b200", ("jpeg", 1_170_301, 322_957, 24, 8, 8, 0.04755, 0.85)),
        ("retinanet", "mi355", ("jpeg", 1_170_301, 322_957, 32, 8, 8, 0.0634, 0.85)),
        ("unet3d", "b200", ("npz", 7200, 146_600_628, 7, 4, 5, 0.162, 0.9)),
    ],
)
def test_the_workloads_of_version_3(name, accelerator, published):
    w = configure(name, accelerator)
    assert published[:3] == (w.format, w.num_files_train, w.record_length)
    assert published[3:] == (w.batch_size, w.read_threads, w.epochs, w.computation_time, w.au)
    assert not w.departures and not w.checkpoints_after(5)


def test_closed_runs_have_seeds_of_their_own_and_one_data_set_and_one_report():
    flags = ["-w", "retinanet", "-g", "mi355", "-n", 1, "-p", "dataset.num_files_train=3"]
    assert storage("datagen", *flags, "train.seed=7") == 0
    files = {path: path.read_bytes() for path in Path("data").rglob("*.jpeg")}
    assert storage("datagen", *flags) == 0
    assert len(files) == 3 and all(path.read_bytes() == content for path, content in files.items())
    for number, seed in enumerate([[], [], ["train.seed=7"]]):
        assert storage("run", "-r", f"results/{number}", *flags, *seed) == 0
    summaries = [read(f"results/{number}/summary.json") for number in range(3)]
    seeds = [summary["parameters"]["train.seed"] for summary in summaries]
    assert len(set(seeds)) == 3 and seeds[2] == 7
    assert all(summary["comparable"] and summary["samples_read"] == [3] * 8 for summary in summaries)
    assert storage("reportgen", "-r", "results") == 2  # A result takes five runs.
    overall = read("results/mlperf_storage_report.json")["overall"]
    assert (overall["accelerator"], overall["num_benchmark_runs"]) == ("mi355", 3)


def test_one_run_writes_checkpoints_and_a_later_one_reads_and_checks_them(capsys):
    def run(out, *params, scale=2**-16):
        flags = ["-w", "llama3-8b", "-g", "b200", "-n", 1, "-c", "open", "--scale", scale, "-r", out]
        return storage("run", *flags, "-p", *(f"checkpoint.{param}" for param in params))

    reading = ["num_checkpoints_write=0", "num_checkpoints_read=3"]
    assert run("early", *reading) == 2
    assert "Write them first" in capsys.readouterr().err
    for count in (1, 2):
        assert (
            run(
                count,
                f"num_checkpoints_write={count}",
                "num_checkpoints_read=0",
                "time_between_checkpoints=0",
            )
            == 0
        )
    assert run("read", *reading) == 0
    metric = read("read/summary.json")["metric"]
    assert len(metric["load_checkpoint_duration_seconds"]) == 3 and not any("save" in key for key in metric)
    assert run("larger", *reading, scale=2**-15) == 2
    shards = sorted(Path("checkpoints").rglob("*.bin"))
    assert len(shards) == 3
    shards[0].write_bytes(shards[0].read_bytes()[::-1])
    assert run("changed", *reading) == 2
    assert "did not read back" in capsys.readouterr().err


def test_a_closed_run_may_leave_out_one_half_and_change_no_count():
    for half in ("read", "write"):
        workload = configure("llama3-8b", params=[f"checkpoint.num_checkpoints_{half}=0"])
        assert (
            workload.num_checkpoints_read + workload.num_checkpoints_write == 10 and not workload.departures
        )
        with pytest.raises(InputError, match="closed run"):
            configure("llama3-8b", params=[f"checkpoint.num_checkpoints_{half}=3"])
    with pytest.raises(InputError, match="both 0"):
        configure("llama3-8b", params=[f"checkpoint.num_checkpoints_{half}=0" for half in ("read", "write")])


def test_record_length_has_its_later_name_too():
    assert (
        configure("unet3d", "b200", ["dataset.record_length_bytes=99"], category="open").record_length == 99
    )


@pytest.mark.parametrize("datasets", [1, 3])
@pytest.mark.parametrize("chunks", [None, True])
def test_every_numbered_hdf5_dataset_is_read(tmp_path, datasets, chunks):
    with h5py.File("a.hdf5", "w") as file:
        for number in range(datasets):
            file.create_dataset(f"records_{number}", data=np.ones((4, 200, 200), np.uint8), chunks=chunks)
    count, source = small.read(LocalStore(tmp_path), "a.hdf5", 4)
    assert count == 4 and source.bytes_read >= datasets * 4 * 200 * 200


def test_generated_hdf5_has_both_names_for_one_copy():
    store, names = small.generate(small.workload("data", format="hdf5", record_length=200_000))
    with h5py.File(store.locate(names[0])) as file:
        assert file["records_0"] == file["records"]


@pytest.mark.parametrize("length", [1, 81, 70_000, 322_957])
def test_a_jpeg_decodes_has_its_samples_size_and_is_read_whole(length):
    store, names = small.generate(
        small.workload("data", format="jpeg", record_length=length, record_length_stdev=0)
    )
    path, side = Path(store.locate(names[0])), int(length**0.5)
    np.testing.assert_array_equal(np.asarray(Image.open(path)), np.full((side, side), 128))
    whole = path.read_bytes()
    assert side**2 < len(whole) < 1.005 * length + 200
    count, source = small.read(store, names[0], 1)
    assert (count, source.bytes_read) == (1, len(whole))
    for end in (0, 3, len(whole) - 1):
        path.write_bytes(whole[:end])
        with pytest.raises(Damaged):
            small.read(store, names[0], 1, range(0))
