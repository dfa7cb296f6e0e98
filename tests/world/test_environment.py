import pytest

from instep import InputError
from instep._ranks.world import Placement, placement
from instep._ranks.world.environment import first_slurm_host, stall_timeout_from

STEP = {"SLURM_PROCID": "6", "SLURM_STEP_NUM_TASKS": "7", "SLURM_STEP_ID": "0", "SLURM_LOCALID": "0"}
STEP |= {"SLURM_NODEID": "3", "SLURM_STEP_TASKS_PER_NODE": "2(x3),1"}
TORCHRUN = {"RANK": "3", "WORLD_SIZE": "4", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "2"}


@pytest.mark.parametrize(
    ("environ", "expected"),
    [
        ({}, Placement()),
        ({"RANK": "3"}, Placement()),
        (STEP, Placement(6, 7, 0, 1, "slurm")),
        (STEP | {"SLURM_NODEID": "2"}, Placement(6, 7, 0, 2, "slurm")),
        (STEP | {"PMI_RANK": "6", "PMI_SIZE": "7"}, Placement(6, 7, 0, 1, "slurm")),
        (STEP | TORCHRUN, Placement(3, 4, 1, 2, "torchrun")),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "8"}, Placement()),  # a batch script
        (STEP | {"SLURM_STEP_ID": "4294967290"}, Placement()),  # salloc's shell
    ],
)
def test_placement(environ, expected):
    assert placement(environ) == expected


@pytest.mark.parametrize("rank", ["4", "-1", "one", ""])
def test_a_bad_variable_is_named(rank):
    with pytest.raises(InputError, match="RANK="):
        placement(TORCHRUN | {"RANK": rank})


@pytest.mark.parametrize(
    ("nodelist", "first"),
    [("a", "a"), ("a,b", "a"), ("n[07-09,11]", "n07"), ("r[2,4]n[1-3],x", "r2n1"), ("x,n[1-2]", "x")],
)
def test_first_slurm_host(nodelist, first):
    assert first_slurm_host(nodelist) == first


@pytest.mark.parametrize("seconds", [0, -1, float("nan"), "soon"])
def test_a_stall_timeout_must_be_positive(seconds):
    with pytest.raises(InputError, match="stall timeout"):
        stall_timeout_from(seconds)
