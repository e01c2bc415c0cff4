"""The layer among others: profilers, other ABIs, late loading, and programs that go past our limits."""

import os
import re
import sys

import pytest
from harness.lab import ROOT, Layout, in_lab, quoted
from harness.mpi import MPICH_4, MPICH_5, OPEN_MPI_4

TWO = Layout()
UNUSUAL, PROFILER = "tests/programs/mpi_unusual.c", "tests/programs/counting_profiler.c"


def run(mpi, mode, scenario, layout=TWO, before=""):
    printed = in_lab(layout, f"{before} {mpi.offloaded(layout, mode)} {mpi.compiled(UNUSUAL)} {scenario}")
    assert printed.count(f"{scenario} is right") == layout.ranks, printed
    return printed


@pytest.mark.parametrize("mpi", [OPEN_MPI_4, MPICH_4], ids=lambda mpi: mpi.name)
@pytest.mark.parametrize("finds", ["", "-DLOOKS_UP"], ids=["calls PMPI", "looks PMPI up"])
@pytest.mark.parametrize("how", ["preloaded", "linked", "built in"])
def test_a_profiler_sees_each_call_once_and_offload_goes_on(mpi, finds, how):
    profiler = mpi.compiled(PROFILER, flags=f"-shared -fPIC {finds}")
    flags = {"preloaded": "", "linked": profiler, "built in": f"{ROOT / PROFILER} {finds}"}[how]
    launch = mpi.offloaded(TWO, "always")
    if how == "preloaded":
        launch = launch.replace(" env ", f" env LD_PRELOAD={profiler} ")
    printed = in_lab(TWO, f"{launch} {mpi.compiled(UNUSUAL, flags=flags)} plain")
    assert printed.count("profiled 1 1 1 1 1, and 0 others") == 2, printed
    assert "offloaded 2, passed 0" in printed


def test_communicators_past_one_ranks_limit_go_to_the_host_mpi_on_all():
    printed = run(OPEN_MPI_4, "always", "communicators")
    assert "offloaded 2, passed 1" in printed
    assert "a rank has too many communicators" in printed


def test_more_calls_in_flight_than_a_session_holds_wait_their_turn():
    assert "offloaded 40000, passed 0" in run(OPEN_MPI_4, "always", "in_flight")


def test_types_built_on_fortran_kinds_are_offloaded(mpi):
    assert "offloaded 4, passed 0" in run(mpi, "always", "fortran_kinds")


def test_one_element_may_hold_over_2_gib():
    assert "offloaded 1, passed 0" in run(OPEN_MPI_4, "always", "huge_element")


@pytest.mark.parametrize("mode", ["always", "auto"])
def test_memory_that_the_kernel_refuses_is_touched_only_by_the_host_mpi(mode):
    run(OPEN_MPI_4, mode, "device_memory", before="OMPI_MCA_btl_vader_single_copy_mechanism=none")


def test_the_bits_are_the_same_whether_the_ranks_or_the_agent_do_the_work():
    by_ranks, by_agent = (run(OPEN_MPI_4, mode, "rounding", Layout(ranks=3)) for mode in ("auto", "always"))
    assert ("by the waiting ranks" in by_ranks, "by the waiting ranks" in by_agent) == (True, False)
    assert "offloaded 24, passed 0" in by_ranks, by_ranks
    assert sorted(re.findall("digest.*", by_ranks)) == sorted(re.findall("digest.*", by_agent))


@pytest.mark.parametrize(("source", "wanted"), [("mpi_operators.c", ", 0 wrong"), ("mpi_behaviour.c", "")])
def test_a_program_on_the_standard_abi_is_offloaded(source, wanted):
    if not MPICH_5.tool("mpicc_abi").exists():
        pytest.skip("it needs micromamba, to install MPICH 5")
    program = MPICH_5.compiled(f"tests/programs/{source}", "mpicc_abi", "-pthread")
    printed = in_lab(TWO, f"ldd {program}; {MPICH_5.offloaded(TWO, 'always')} {program} requests")
    assert all(part in printed for part in ["libmpi_abi.so", ", passed 0", wanted]), printed


def test_an_mpi_that_is_opened_late_and_privately_is_offloaded():
    program = f"{sys.executable} {quoted(ROOT / 'tests/programs/mpi_late.py')} libmpich.so.12"
    printed = in_lab(TWO, f"{MPICH_4.offloaded(TWO, 'always')} {program}")
    assert (printed.count("the sum is 42"), "offloaded 1, passed 0" in printed) == (2, True)


@pytest.mark.parametrize("layout", [Layout(ranks=3), Layout(ranks=4, nodes=2)], ids=["1 node", "2 nodes"])
@pytest.mark.parametrize("mode", ["always", "auto"])
def test_random_programs_give_what_the_host_mpi_gives(mode, layout, tmp_path):
    first, seeds = os.environ.get("DPUCOLL_TEST_SEEDS", "0 10").split()
    program = f"{OPEN_MPI_4.compiled('tests/programs/mpi_random.c')} {first} {seeds} {tmp_path}"
    table = f"DPUCOLL_MPI_TABLE={quoted(ROOT / 'tests/programs/everything.toml')}"
    in_lab(layout, f"{OPEN_MPI_4.launch(layout)} {program}/host reference")
    printed = in_lab(layout, f"{table} {OPEN_MPI_4.offloaded(layout, mode)} {program}/ours")
    assert int(re.search(r"offloaded (\d+)", printed)[1]) > 10 * int(seeds)
    for rank in range(layout.ranks):
        ours, hosts = (sorted((tmp_path / f"{whose}.{rank}").read_text().splitlines()) for whose in ("ours", "host"))
        assert len(ours) > 10 * int(seeds)
        assert ours == hosts
