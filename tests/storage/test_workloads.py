import json
import subprocess
import sys

import pytest

from instep import InputError
from instep._cli.main import main
from instep._storage.workloads.configure import BUILT_IN, configure
from instep._storage.workloads.sizing import GIB, checkpoint_shards


def printed(capsys, *words):
    assert main(["storage", *map(str, words)]) == 0
    return capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "published"),
    [
        ("cosmoflow", ("tfrecord", 524_288, 1, 2_828_486, 71_311, 1, 4, 0.0035, 0.00551, 0.7)),
        ("resnet50", ("tfrecord", 1024, 1251, 114_660.07, 0, 400, 8, 0.224, 0.435, 0.9)),
        ("unet3d", ("npz", 168, 1, 146_600_628, 68_341_808, 7, 4, 0.323, 0.636, 0.9)),
    ],
)
def test_the_published_table(name, published):
    w, a100 = configure(name, "h100"), configure(name, "a100")
    assert published == (
        *(w.format, w.num_files_train, w.num_samples_per_file, w.record_length, w.record_length_stdev),
        *(w.batch_size, w.read_threads, w.computation_time, a100.computation_time, w.au),
    )
    assert (w.epochs, w.departures) == (5, ())
    assert [epoch for epoch in range(1, 10) if w.checkpoints_after(epoch)] == [5, 7, 9] * (name == "unet3d")


@pytest.mark.parametrize(
    ("name", "accelerators", "hosts", "memory", "files"),
    [
        ("unet3d", 8, 2, 128, 28_000),  # 500 x 7 x 8
        ("unet3d", 1, 2, 128, 9375),  # 1280 GiB / 146,600,628
        ("resnet50", 16, 1, 64, 2557),  # 3,200,000 // 1251
        ("cosmoflow", 8, 1, 32, 60_738),  # 160 GiB / 2,828,486
    ],
)
def test_datasize(capsys, name, accelerators, hosts, memory, files):
    words = ["datasize", "-w", name, "-g", "a100", "-n", accelerators, "-c", hosts, "-m", memory]
    assert f"dataset.num_files_train={files}\n" in printed(capsys, *words)
    assert json.loads(printed(capsys, *words, "--json"))["num_files_train"] == files


@pytest.mark.parametrize(
    ("name", "ranks", "total", "first"),
    [
        ("8b", 8, 105, 105 / 8),
        ("70b", 8, 911 / 8, 911 / 64),
        ("405b", 512, 5288, 4533 / 512 + 755 / 256),
        ("8b", 16, 105, 105 / 16),
    ],
)
def test_checkpoint_shards(name, ranks, total, first):
    shards = checkpoint_shards(configure(f"llama3-{name}"), ranks)
    assert (sum(shards) / GIB, shards[0] / GIB) == pytest.approx((total, first))


@pytest.mark.parametrize(
    ("param", "message"),
    [
        ("reader.read_thread=2", "Did you mean 'reader.read_threads'"),
        ("epochs=2", "Did you mean 'train.epochs'"),
        ("dataset.format=npz", "closed run. Add --category open"),
        ("train.epochs=1", "closed run"),
        ("reader.prefetch_size=3", "from 0 to 2"),
        ("dataset.num_files_train=0", "from 1 to"),
        ("dataset.num_files_train=1.5", "whole number"),
        ("dataset.num_files_train=nan", "whole number"),
        ("dataset.num_files_train=6,000", "'6,000'"),
        ("dataset.data_folder=", "needs one value"),
        ("storage.storage_type=s4", "Choose from: .*s3"),
        ("reader.read_threads", "KEY=VALUE"),
    ],
)
def test_bad_parameters(param, message):
    with pytest.raises(InputError, match=message):
        configure("cosmoflow", "h100", [param])


@pytest.mark.parametrize(
    ("name", "accelerator", "message"),
    [
        ("cosmoflo", "h100", "Did you mean 'cosmoflow'"),
        ("unet3d", "v100", "100'"),
        ("unet3d", None, "a100, h100"),
        ("forecast", None, "--from-run"),
    ],
)
def test_bad_workloads(name, accelerator, message):
    with pytest.raises(InputError, match=message):
        configure(name, accelerator)


def test_only_trial_parameters_make_a_result_not_comparable():
    def departures(*params):
        return configure("unet3d", "h100", params, category="open").departures

    assert departures("dataset.format=npy", "++workload.reader.read_threads=9", "train.epochs=5") == ()
    assert departures("train.epochs=1") == ("train.epochs is 1",)


def test_the_spread_shrinks_with_the_record_length():
    workload = configure("unet3d", "h100", ["dataset.record_length=1e6"], category="open")
    assert workload.record_length_stdev == 466_177


@pytest.mark.parametrize("name", BUILT_IN)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_configview_prints_a_workload_file(tmp_path, capsys, name, encoding):
    change = 'dataset.data_folder=a "quoted" \\ földer=1'
    path, kind = tmp_path / "mine.toml", "mi355" if name == "retinanet" else "h100"
    path.write_text(
        printed(capsys, "configview", "-w", name, "-g", kind.upper(), "-p", change), encoding, newline="\r\n"
    )
    assert configure(str(path)).parameters() == configure(name, kind, [change]).parameters()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[reader]\nbatchsize = 2", "mine.toml: .* Did you mean 'reader.batch_size'"),
        ("reader:\n  batch_size: 2", "line 1"),
        ("format = 2", "Upgrade"),
        ("format = 'npz'", "dataset.format"),
        ("", "sets no parameter"),
    ],
)
def test_bad_workload_files(tmp_path, text, message):
    (tmp_path / "mine.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        configure(str(tmp_path / "mine.toml"))


def test_the_forecast_workload(tmp_path):
    result = {
        "format": 1,
        "config": {"batch_size": 256, "lookback": 60, "horizon": 30, "precision": "fp32"},
        "data": {"columns": list("abcdefg"), "windows": {"train": 8000}},
        "ranks": [{}, {}],
    }
    (tmp_path / "result.json").write_text(json.dumps(result))
    with pytest.raises(InputError, match="finished training run"):
        configure("forecast", from_run=tmp_path)
    (tmp_path / "result.json").write_text(json.dumps(result | {"speed": {"windows_per_second": 12_800}}))
    workload = configure("forecast", from_run=tmp_path)
    assert (workload.batch_size, workload.computation_time) == (128, 0.02)
    assert (workload.record_length, workload.samples) == (90 * 7 * 4, 8000)


def test_datasize_loads_nothing_heavy():
    script = (
        "import sys; from instep._cli.main import main; main('storage datasize -w unet3d -n 1'.split()); "
        "print({'numpy', 'torch'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).endswith("set()\n")
