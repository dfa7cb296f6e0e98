"""Real processes, with instep's group, a user's own group, and no group at all."""

import json
import os
import subprocess
import sys
from itertools import chain
from pathlib import Path

import pytest

from instep.loader import Loader
from tests.loader.layouts import global_batches, job, numbered, write

SCRIPT = """
import json, os, sys
import instep
from instep.loader import Loader

folder, group = sys.argv[1:]
rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
if group == "instep":
    instep.init()
else:
    import torch.distributed as dist
    dist.init_process_group("gloo", init_method=f"file://{folder}/_store", rank=rank, world_size=size)

def attempt(dataset=folder, **options):
    try:
        return [inputs["id"].tolist() for inputs, _ in Loader(dataset, 10, shuffle=True, **options)]
    except instep.InputError as error:
        return str(error)

own = f"{folder}/part-{rank}.parquet"
found = {
    "shared": attempt(),
    "divided twice": attempt(own, global_size=size, global_rank=rank),
    "own file": attempt(own, global_size=1, global_rank=0),
    "seeds": attempt(seed=rank),
    "same rank": attempt(global_rank=0),
}
with open(f"{folder}/_{rank}.json", "w") as file:
    json.dump(found, file)
if group == "torch":
    dist.destroy_process_group()  # or gloo's threads may abort the interpreter's exit
"""


def check(folder, ranks):
    found = [json.loads((folder / f"_{rank}.json").read_text()) for rank in range(ranks)]
    steps = zip(*(one["shared"] for one in found), strict=True)
    assert [list(chain(*step)) for step in steps] == global_batches(
        job(folder, 1, batch_size=10 * ranks, shuffle=True)
    )
    for rank, one in enumerate(found):
        for words in (
            "divided twice",
            "same full list",
            "global_size=1",
            f"rank 1 has {folder}/part-1.parquet",
        ):
            assert words in one["divided twice"]
        assert sorted(chain(*one["own file"])) == list(range(25 * rank, 25 * rank + 25))
        assert "differ in seed: rank 0 has 0; rank 1 has 1" in one["seeds"]
        assert "would read the same rows" in one["same rank"]


@pytest.mark.slow
def test_four_ranks_of_instep(tmp_path, instep_command):
    folder = write(tmp_path / "data", numbered(100), [25, 50, 75])
    instep_command("run", "-n", 4, "--", sys.executable, "-c", SCRIPT, folder, "instep", cwd=tmp_path)
    check(folder, 4)


@pytest.mark.slow
def test_a_users_own_process_group(tmp_path):
    write(tmp_path, numbered(50), [25])
    environment = os.environ | {"WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, "-c", SCRIPT, tmp_path, "torch"]
    ranks = [subprocess.Popen(command, env=environment | {"RANK": rank}) for rank in "01"]
    try:
        assert [rank.wait(200) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    check(tmp_path, 2)


def test_the_launchers_variables_are_enough(monkeypatch):
    for name, value in {"RANK": "2", "WORLD_SIZE": "3", "LOCAL_RANK": "2", "LOCAL_WORLD_SIZE": "3"}.items():
        monkeypatch.setenv(name, value)
    assert Loader(numbered(9), 3).peek()[0]["id"].tolist() == [6, 7, 8]


def test_numpy_batches_need_no_torch_or_tensorflow(tmp_path):
    write(tmp_path, numbered(5))
    (tmp_path / "_absent").mkdir()
    for package in "torch", "pandas", "keras", "tensorflow":
        (tmp_path / f"_absent/{package}.py").write_text("raise ModuleNotFoundError")
    program = "from instep.loader import Loader; print(len(list(Loader('..', 2, shuffle=True))))"
    command = [sys.executable, "-c", program]
    assert subprocess.check_output(command, cwd=tmp_path / "_absent", text=True) == "3\n"


@pytest.mark.slow
def test_the_example_learns_from_a_sorted_file(tmp_path, instep_command):
    example = Path(__file__).parents[2] / "examples/parquet_classifier.py"
    subprocess.run([sys.executable, example, "--write", tmp_path / "data"], check=True)
    done = instep_command("run", "-n", 2, "--", sys.executable, example, tmp_path / "data", cwd=tmp_path)
    assert float((done.stdout + done.stderr).split("accuracy")[-1].split()[0]) > 0.9
