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
        ({"RANK": "0"}, Placement()),
        ({"RANK": "admiral"}, Placement()),
        ({"PALS_RANKID": "3", "PALS_LOCAL_RANKID": "1", "WORLD_SIZE": "4"}, Placement(3, 4, 1, 1, "pals")),
        (STEP | {"PMIX_RANK": "6", "PALS_RANKID": "6", "WORLD_SIZE": "7"}, Placement(6, 7, 0, 1, "slurm")),
        (STEP | {"PMI_RANK": "6", "PMI_SIZE": "8"}, Placement(6, 8, 0, 1, "mpich")),
        (STEP | {"SLURM_PROCID": "0", "PMIX_RANK": "0", "SLURM_PTY_PORT": "40000"}, Placement()),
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


@pytest.mark.parametrize(
    ("environ", "seen"),
    [
        *(({name: "0"}, f"{name}=0") for name in ("PMI_ID", "PMI_RANK", "PALS_RANKID", "PMIX_RANK")),
        ({"OMPI_COMM_WORLD_RANK": "1", "ALPS_APP_PE": "1"}, "OMPI_COMM_WORLD_RANK=1, ALPS_APP_PE=1"),
        ({"RANK": "3"}, "RANK=3"),
        ({"WORLD_SIZE": "4", "LOCAL_RANK": "1"}, "WORLD_SIZE=4"),
        ({"SLURM_PROCID": "2", "SLURM_NTASKS": "8"}, "SLURM_PROCID=2"),
        (STEP | {"PMI_ID": "6"}, "PMI_ID=6"),  # mpiexec starts its daemons with srun
        (STEP | {"PMIX_RANK": "20"}, "PMIX_RANK=20"),
    ],
)
def test_half_a_launcher_is_refused(environ, seen):
    with pytest.raises(InputError, match=f"has {seen}, .* To run alone, unset"):
        placement(environ)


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
