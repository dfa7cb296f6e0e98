"""Scripts that say `import horovod`, under `instep run --horovod`."""

import re
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow
EXAMPLES = Path(__file__).parents[2] / "examples"

IMPORTS = """
import horovod, horovod.torch, instep.compat.horovod.torch, instep.spark, pytest, sibling
from horovod.common.exceptions import HorovodInternalError
from horovod.spark.common.store import Store
from horovod.spark.torch import TorchEstimator
from horovod.torch.mpi_ops import Sum
import horovod.spark.torch

assert horovod.torch is instep.compat.horovod.torch and Sum is horovod.torch.Sum
assert (TorchEstimator, Store) == (instep.spark.TorchEstimator, instep.spark.Store)
assert horovod.spark.run is instep.spark.run
with pytest.raises(ImportError, match="does not support horovod.runner.launch. Use `instep run`"):
    import horovod.runner.launch
from horovod.common.elastic import ObjectState
from horovod.common.util import env, gpu_available, is_version_greater_equal_than, mpi_built, split_list
from horovod.runner.util.threads import in_thread
from horovod.torch.elastic.state import TorchState
import os, torch

assert TorchState is horovod.torch.elastic.TorchState and issubclass(TorchState, ObjectState)
assert gpu_available("torch") == torch.cuda.is_available() and not mpi_built(verbose=True)
assert split_list("abcde", 3) == ["ab", "cd", "e"] and is_version_greater_equal_than("2.10.0", "2.9.0")
with env(HOROVOD_RANK="7", COLOUR="red", SHAPE=None):
    in_thread(print, (os.environ["HOROVOD_RANK"],)).join()
assert os.environ["HOROVOD_RANK"] == "0" and not {"COLOUR", "SHAPE"} & set(os.environ)

def mean_rank():
    import horovod.torch as hvd, torch
    hvd.init()
    return hvd.allreduce(torch.tensor(float(hvd.rank()))).item()

print(horovod.run(mean_rank, np=2))
"""


def test_horovods_modules_are_insteps(instep_command, tmp_path):
    (tmp_path / "own").mkdir()
    (tmp_path / "own/sibling.py").touch()
    path = f"PYTHONPATH={tmp_path / 'own'}:{EXAMPLES.parent / 'src'}"
    done = instep_command("run", "--horovod", "-x", path, sys.executable, "-c", IMPORTS, cwd=tmp_path)
    assert done.stdout == "7\n[0.5, 0.5]\n"


@pytest.mark.parametrize("name", ["horovod_torch.py", "horovod_keras.py", "horovod_elastic.py"])
def test_the_example_learns(name, instep_command, tmp_path):
    flags = ["--horovod", "-np", 2, "-H", "localhost:2"] if "torch" in name else ["--horovod"]
    done = instep_command("run", *flags, sys.executable, EXAMPLES / name, cwd=tmp_path)
    losses = [float(loss) for loss in re.findall(r"loss:? ([\d.]+)", done.stdout)]
    assert len(losses) == 5 and losses[-1] < losses[0] / 4


def test_tensorflow_and_keras_get_the_answer_of_one_process_and_then_the_watchdog(instep_command, tmp_path):
    script = Path(__file__).with_name("tensorflow_checks.py")
    done = instep_command("run", "--horovod", "-n", 2, sys.executable, script, cwd=tmp_path, expect=3)
    assert done.stdout.count("checked") == 2, done.stderr
    assert 'rank 1: "ragged", allreduce (Average) of float32[2]' in done.stderr
    assert re.search(r"Rank 1 is at tensorflow_checks.py:\d+", done.stderr)
