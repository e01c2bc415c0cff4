"""Programs with no MPI layer, which learn their ranks from whichever launcher started them."""

import sys
from pathlib import Path

import pytest
from harness.lab import DPUCOLL, ROOT, Layout, attempt, in_lab, quoted
from harness.mpi import MPICH_4, OPEN_MPI_4

PYTHON = f"{sys.executable} {quoted(ROOT / 'tests/programs/world_sum.py')}"
SUM = f"{quoted(DPUCOLL)} run -- {PYTHON}"
TWO = Layout()


def test_ranks_with_no_mpi_meet_across_nodes_through_the_launcher(mpi):
    layout = Layout(ranks=4, nodes=2)
    line = f"{mpi.launch(layout)} {quoted(DPUCOLL)} perf allreduce --sizes 8 --iterations 1"
    assert "4 ranks on 2 nodes" in in_lab(layout, line)


@pytest.mark.parametrize("layout", [TWO, Layout(nodes=2)], ids=["1 node", "2 nodes"])
def test_hydra_with_a_port_in_place_of_a_socket(layout):
    assert in_lab(layout, f"{MPICH_4.launch(layout)} -pmi-port {SUM}").count("2 ranks sum to 3") == 2


@pytest.mark.parametrize("mpi", [OPEN_MPI_4, MPICH_4], ids=lambda mpi: mpi.name)
@pytest.mark.parametrize(
    "stale", ["RANK=0 WORLD_SIZE=1", "RANK=3 WORLD_SIZE=8", "SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1", "PALS_RANKID=5"]
)
def test_variables_left_in_the_shell_lose_to_the_launcher(mpi, stale):
    assert in_lab(TWO, f"{stale} {mpi.launch(TWO)} {SUM}").count("2 ranks sum to 3") == 2


def test_the_innermost_launcher_wins():
    line = f"{OPEN_MPI_4.launch(TWO)} {quoted(DPUCOLL)} run -n 3 -- {PYTHON}"
    assert in_lab(TWO, line).count("3 ranks sum to 6") == 6


def test_a_real_conflict_names_both_launchers():
    done = attempt(TWO, f"OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=2 PMI_RANK=1 PMI_SIZE=4 {SUM}")
    assert done.returncode
    assert "Open MPI says OMPI_COMM_WORLD_RANK=0" in done.stdout
    assert "PMI_RANK=1 PMI_SIZE=4" in done.stdout


@pytest.mark.parametrize(
    "variables",
    [
        "SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_STEP_NUM_NODES=1 SLURM_STEP_NUM_TASKS=2 SLURM_LOCALID=$r SLURM_PROCID=$r",
        "FLUX_JOB_ID=f2 FLUX_JOB_NNODES=1 FLUX_JOB_SIZE=2 FLUX_TASK_LOCAL_ID=$r FLUX_TASK_RANK=$r",
    ],
    ids=["srun's", "Flux's"],
)
def test_a_resource_managers_variables_are_enough_on_one_node(variables):
    assert in_lab(TWO, f"for r in 0 1; do {variables} {SUM} & done; wait").count("2 ranks sum to 3") == 2


@pytest.mark.parametrize("layout", [TWO, Layout(nodes=2)], ids=["1 node", "2 nodes"])
@pytest.mark.parametrize("order", ["before", "after"])
@pytest.mark.parametrize(
    ("mpi", "library"), [(OPEN_MPI_4, "libmpi.so.40"), (MPICH_4, "libmpi.so.12")], ids=["Open MPI", "MPICH"]
)
def test_the_world_team_forms_beside_mpi4py(mpi, library, order, layout, tmp_path):
    # PyPI's wheel knows MPICH by another name than Debian's.
    (tmp_path / "libmpi.so.12").symlink_to(next(Path("/usr/lib").glob("*/libmpich.so.12")))
    line = f"{mpi.launch(layout)} env LD_LIBRARY_PATH={tmp_path} MPI4PY_LIBMPI={library} {SUM} {order}"
    assert in_lab(layout, line).count("2 ranks sum to 3") == 2
