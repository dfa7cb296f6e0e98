"""A wheel and a git URL, installed and used outside the checkout."""

import json
import os
import shutil
import site
import subprocess
import sys
import tomllib
from importlib.metadata import distributions
from pathlib import Path

import pytest
from packaging.version import Version

from tests.forecast.signals import SMALL, flags, waves
from tests.release.lowest import pins
from tests.s3_server import s3_server  # noqa: F401

ROOT = Path(__file__).parents[2]
# What the extras and the tests bring. The core must run without them.
NOT_CORE = "pandas tensorflow keras pyspark dask numba sklearn onnx onnxruntime mpi4py h5py openpyxl s3fs"
NOT_CORE += " xarray netCDF4 cftime zarr comtrade polars"


def call(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def install(source, target):
    """Into a folder that wins over the checkout. The dependencies are this environment's."""
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-build-isolation", "--no-index"]
    call(*pip, "--target", target, source)
    blocker = f"import sys\nsys.modules.update(dict.fromkeys({NOT_CORE.split()}))\n"
    (target / "sitecustomize.py").write_text(blocker)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(target), *site.getsitepackages()])}
    assert call(sys.executable, "-c", "import instep; print(instep.__file__)", env=environment).startswith(
        str(target)
    )
    return environment


@pytest.mark.slow
def test_a_wheel_runs_the_demo_with_no_extra(tmp_path):
    call(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, ROOT)
    environment = install(next(tmp_path.glob("*.whl")), tmp_path / "site")
    assert (tmp_path / "site/instep/py.typed").exists()
    instep = tmp_path / "site/bin/instep"
    assert "demo/report.html" in call(instep, "demo", "--out", "demo", cwd=tmp_path, env=environment)
    result = json.loads((tmp_path / "demo/result.json").read_text())
    assert (result["data"]["series"], len(result["ranks"])) == (3, 2)
    assert result["test"]["mse"] < 0.9 * result["test"]["baselines"]["persistence"]["mse"]
    export = [instep, "export", "demo", "--out", "demo.onnx"]
    refused = subprocess.run(export, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert refused.returncode == 2
    assert 'pip install ".[onnx]"' in refused.stderr


@pytest.mark.slow
def test_a_git_url_trains_and_predicts(tmp_path):
    if not (shutil.which("git") and (ROOT / ".git").exists()):
        pytest.skip("this is not a git checkout")
    options = {"cwd": tmp_path, "env": install(f"git+{ROOT.as_uri()}", tmp_path / "site")}
    waves().to_csv(tmp_path / "data.csv", index=False)
    printed = call(
        sys.executable, "-m", "instep", "train", "data.csv", *flags(out="a", json=True, **SMALL), **options
    )
    assert json.loads(printed)["status"] == "done"
    call(sys.executable, "-m", "instep", "predict", "a", "data.csv", "--out", "next.csv", **options)
    assert len((tmp_path / "next.csv").read_text().splitlines()) == 1 + SMALL["horizon"]


def test_bash_completes_commands_and_flags(instep_command, tmp_path):
    (tmp_path / "completion").write_text(instep_command("completion", "bash").stdout)
    script = (
        'source completion; COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1)); _shtab_instep; echo "${COMPREPLY[@]}"'
    )
    assert call("bash", "-c", script, "_", "instep", "tra", cwd=tmp_path).split() == ["train"]
    assert call("bash", "-c", script, "_", "instep", "train", "--look", cwd=tmp_path).split() == [
        "--lookback"
    ]


@pytest.mark.slow
def test_the_lower_bounds_train_on_two_ranks_limit_threads_and_write_to_s3(tmp_path, s3_server):  # noqa: F811
    lowest = Path(sys.prefix, "lowest")
    if not lowest.is_dir():
        pytest.skip("`make setup` installs the lower bounds")
    installed = {each.name: Version(each.version) for each in distributions(path=[str(lowest)])}
    assert installed == {name: Version(version) for name, version in (pin.split("==") for pin in pins())}
    script = f"""
import numpy, threadpoolctl
assert [pool for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "blas"]
import instep
from instep._storage.stores.s3 import S3Store
store = S3Store({s3_server.bucket("lowest").removeprefix("s3://")!r}, "")
store.write("a", [memoryview(b"bytes")])
assert store.open("a").read_into(memoryview(bytearray(9)), 0, 9) == 5
run = instep.train("data.csv", model="cnn", lookback=6, horizon=2, epochs=1, ranks=2, cache="always")
assert len(run.predict("data.csv")) == 2
"""
    waves().to_csv(tmp_path / "data.csv", index=False)
    path = os.pathsep.join([str(lowest), str(ROOT / "src")])
    call(
        sys.executable,
        "-c",
        script,
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": path, "INSTEP_CACHE": "cache"},
    )


def test_no_extra_puts_the_cpu_build_of_tensorflow_over_another_unasked():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert [name for name, needs in extras.items() if "tensorflow-cpu" in " ".join(needs)] == [
        "tensorflow-cpu"
    ]
