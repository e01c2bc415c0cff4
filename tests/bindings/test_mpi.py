"""Our own MPI programs under the preloaded layer, on every MPI."""

import re

import pytest
from harness.lab import DPUCOLL, Layout, attempt, in_lab, quoted
from harness.mpi import MPICH_4, MPICH_5, OPEN_MPI_4, OPEN_MPI_5

TWO_NODES = Layout(nodes=2)


@pytest.fixture(params=[OPEN_MPI_4, OPEN_MPI_5, MPICH_4, MPICH_5], ids=lambda mpi: mpi.name)
def mpi(request):
    if not request.param.tool("mpirun").exists():
        pytest.skip("it needs micromamba, to install this MPI")
    return request.param


def test_every_collective_gives_what_the_host_mpi_gives(mpi):
    layout = Layout(ranks=4, nodes=2)
    # The reference is always Open MPI 4's own, whose ranks yield their cores to each other.
    reference = in_lab(layout, f"{OPEN_MPI_4.launch(layout)} {OPEN_MPI_4.compiled('tests/programs/mpi_results.c')}")
    printed = in_lab(layout, f"{mpi.offloaded(layout, 'always')} {mpi.compiled('tests/programs/mpi_results.c')}")
    ours, theirs = (sorted(re.findall("digest.*", text)) for text in (printed, reference))
    assert len(ours) == 20
    assert ours == theirs
    assert re.search(r"dpucoll: offloaded 4\d\d, passed 4\n", printed), printed
    assert all(
        reason in printed for reason in ["a user op", "no such collective", "no such op", "an intercommunicator"]
    )


@pytest.mark.parametrize("scenario", ["requests-progress-threads", "errors", "frozen"])
def test_offloaded_calls_behave_as_mpi_says(mpi, scenario):
    program = mpi.compiled("tests/programs/mpi_behaviour.c", flags="-pthread")
    assert ", passed 0" in in_lab(TWO_NODES, f"{mpi.offloaded(TWO_NODES, 'always')} {program} {scenario}")


@pytest.mark.parametrize("mpi", [OPEN_MPI_4, MPICH_4], ids=lambda mpi: mpi.name)
def test_fortran_is_offloaded_through_both_bindings(mpi):
    program = mpi.compiled("tests/programs/mpi_fortran.f90", "mpif90")
    assert "offloaded 3, passed 0" in in_lab(Layout(), f"{mpi.offloaded(Layout(), 'always')} {program}")


def test_auto_keeps_what_would_be_slower_and_says_why(mpi):
    program = mpi.compiled("tests/programs/mpi_vector.cpp", "mpicxx")
    printed = in_lab(Layout(), f"{mpi.offloaded(Layout(), 'auto')} {program}")
    assert all(part in printed for part in ["offloaded 1, passed 2", "too small", "a communicator of one"])
    assert "offloaded 2, passed 1" in in_lab(TWO_NODES, f"{mpi.offloaded(TWO_NODES, 'auto')} {program}")
    assert "offloaded 0, passed 3" in in_lab(Layout(), f"{mpi.offloaded(Layout(), 'never')} {program}")


def test_a_system_agent_is_used_and_a_missing_one_is_named(tmp_path):
    program = OPEN_MPI_4.compiled("tests/programs/mpi_vector.cpp", "mpicxx")
    auto, always, typo = (
        f"DPUCOLL_AGENT={tmp_path}/a {OPEN_MPI_4.offloaded(Layout(), mode)} {program}"
        for mode in ("auto", "always", "sometimes")
    )
    assert "nothing is offloaded: cannot reach an agent" in in_lab(Layout(), auto)
    for line, cause in (always, "cannot reach an agent"), (typo, "must be auto, always or never"):
        done = attempt(Layout(), line)
        assert done.returncode
        assert cause in done.stdout
    agent = f"DPUCOLL_HOST__LISTEN={tmp_path}/a {quoted(DPUCOLL)}-agent & until [ -e {tmp_path}/a ]; do sleep 0.1; done"
    assert "offloaded 3, passed 0" in in_lab(Layout(), f"{agent}; {always}")


def test_ranks_with_no_mpi_meet_across_nodes_through_the_launcher(mpi):
    layout = Layout(ranks=4, nodes=2)
    assert "4 ranks on 2 nodes" in in_lab(
        layout, f"{mpi.launch(layout)} {quoted(DPUCOLL)} perf allreduce --sizes 8 --iterations 1"
    )
