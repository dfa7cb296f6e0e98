"""Files go both ways with the real dlio-benchmark, where `python -m benchmarks storage` has installed it."""

import subprocess

import pytest

from benchmarks.peers import dlio
from instep._storage.stores.file_names import GeneratedNames, find_files
from instep._storage.stores.local import LocalStore
from tests.storage import small

# One process for all formats, because each start of DLIO costs ten seconds.
SCRIPT = """
import os, sys
from hydra import compose, initialize_config_module
from dlio_benchmark.main import DLIOBenchmark
from dlio_benchmark.utils.utility import DLIOMPI
from dlio_benchmark.utils.config import ConfigArguments
import dlio_benchmark.framework.tf_framework, dlio_benchmark.framework.torch_framework

def run(format, folder, generate):
    DLIOMPI.get_instance().initialize()
    settings = {
        "dataset.data_folder": f"{folder}/{format}", "dataset.format": format, "dataset.num_files_train": 4,
        "dataset.num_subfolders_train": 2, "dataset.num_samples_per_file": 3, "dataset.record_length": 10000,
        "dataset.record_length_stdev": 500, "reader.batch_size": 2, "reader.read_threads": 1,
        "dataset.generation_buffer_size": 2**20,
        "train.epochs": 1, "train.computation_time": 0.001, "output.folder": f"out/{folder}/{format}",
        "workflow.generate_data": generate, "workflow.train": not generate, "workflow.checkpoint": False,
    }
    workload = "cosmoflow_h100" if format == "tfrecord" else "unet3d_h100"
    overrides = [f"workload={workload}", *(f"++workload.{key}={value}" for key, value in settings.items())]
    with initialize_config_module("dlio_benchmark.configs", version_base=None):
        benchmark = DLIOBenchmark(compose("config", overrides)["workload"])
    benchmark.initialize()
    benchmark.run()
    if not generate:
        print("steps", format, len(benchmark.stats.output[1]["proc"]["block1"]), flush=True)

for format in sys.argv[1:]:
    for folder, generate in (("ours", False), ("theirs", True)):
        if not os.fork():  # DLIO keeps its settings in singletons
            run(format, folder, generate)
            os._exit(0)
        assert os.wait()[1] == 0
"""
FORMATS = ["tfrecord", "npz", "npy", "hdf5"]


@pytest.mark.slow
@pytest.mark.skipif(not (dlio.FOLDER / "ready").exists(), reason="dlio-benchmark is not installed")
def test_files_are_interchangeable(tmp_path):
    shape = {"num_samples_per_file": 3, "num_subfolders_train": 2}
    for format in FORMATS:
        small.generate(small.workload(tmp_path / "ours" / format, format=format, **shape))
        (tmp_path / "ours" / format / "valid").mkdir()
    command = [dlio.FOLDER / "bin/python", "-c", SCRIPT, *FORMATS]
    done = subprocess.run(
        command, cwd=tmp_path, env=dlio.environment(tmp_path), capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    for format in FORMATS:
        assert f"steps {format} 6\n" in done.stdout
        store = LocalStore(tmp_path / "theirs" / format)
        names = find_files(store, small.workload(store.root, format=format, **shape))
        assert names == GeneratedNames(4, 2, format)
        assert [small.read(store, names[number], 3)[0] for number in range(4)] == [3] * 4
