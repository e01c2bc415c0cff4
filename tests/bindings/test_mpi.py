"""Our own MPI programs under the preloaded layer, on every MPI."""

import re

import pytest
from harness.lab import DPUCOLL, Layout, attempt, in_lab, quoted
from harness.mpi import MPICH_4, OPEN_MPI_4

TWO_NODES = Layout(nodes=2)


def test_every_collective_gives_what_the_host_mpi_gives(mpi):
    layout = Layout(ranks=4, nodes=2)
    # The reference is always Open MPI 4's own, whose ranks yield their cores to each other.
    reference = in_lab(layout, f"{OPEN_MPI_4.launch(layout)} {OPEN_MPI_4.compiled('tests/programs/mpi_results.c')}")
    printed = in_lab(layout, f"{mpi.offloaded(layout, 'always')} {mpi.compiled('tests/programs/mpi_results.c')}")
    ours, theirs = (sorted(re.findall("digest.*", text)) for text in (printed, reference))
    assert len(ours) == 20
    assert ours == theirs
    assert re.search(r"dpucoll: offloaded [45]\d\d, passed 1\n", printed), printed
    assert "an intercommunicator" in printed


def test_every_predefined_op_is_offloaded_on_every_type_that_allows_it(mpi):
    printed = in_lab(Layout(), f"{mpi.offloaded(Layout(), 'always')} {mpi.compiled('tests/programs/mpi_operators.c')}")
    assert printed.count("314 pairs, 0 wrong") == 2, printed
    assert "offloaded 314, passed 0" in printed


@pytest.mark.parametrize("scenario", ["requests-progress-threads", "errors", "frozen"])
def test_offloaded_calls_behave_as_mpi_says(mpi, scenario):
    program = mpi.compiled("tests/programs/mpi_behaviour.c", flags="-pthread")
    assert ", passed 0" in in_lab(TWO_NODES, f"{mpi.offloaded(TWO_NODES, 'always')} {program} {scenario}")


def test_by_default_a_large_post_finishes_with_every_rank_frozen():
    program = OPEN_MPI_4.compiled("tests/programs/mpi_behaviour.c", flags="-pthread")
    line = f"{OPEN_MPI_4.offloaded(Layout(), 'auto')} {program} frozen-while-waiting"
    assert "offloaded 1, passed 0" in in_lab(Layout(), line)


@pytest.mark.parametrize("mpi", [OPEN_MPI_4, MPICH_4], ids=lambda mpi: mpi.name)
def test_fortran_is_offloaded_through_both_bindings(mpi):
    program = mpi.compiled("tests/programs/mpi_fortran.f90", "mpif90")
    assert "offloaded 3, passed 0" in in_lab(Layout(), f"{mpi.offloaded(Layout(), 'always')} {program}")


def test_a_system_agent_is_used_and_a_missing_one_is_named(tmp_path):
    program = OPEN_MPI_4.compiled("tests/programs/mpi_vector.cpp", "mpicxx")
    auto, always, typo = (
        f"DPUCOLL_AGENT={tmp_path}/a {OPEN_MPI_4.offloaded(Layout(), mode)} {program}"
        for mode in ("auto", "always", "sometimes")
    )
    printed = in_lab(Layout(), auto)
    assert "nothing is offloaded: cannot reach an agent" in printed
    assert "left to MPI: a rank cannot reach its agent" in printed
    for line, cause in (always, "cannot reach an agent"), (typo, "must be auto, always or never"):
        done = attempt(Layout(), line)
        assert done.returncode
        assert cause in done.stdout
    agent = f"DPUCOLL_HOST__LISTEN={tmp_path}/a {quoted(DPUCOLL)}-agent & until [ -e {tmp_path}/a ]; do sleep 0.1; done"
    assert "offloaded 3, passed 0" in in_lab(Layout(), f"{agent}; {always}")
