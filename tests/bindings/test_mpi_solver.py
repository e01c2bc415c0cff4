"""Small reductions across nodes, on quick networks and slow ones."""

import re
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from harness.lab import DPUCOLL, Layout, attempt, in_lab, quoted
from harness.mpi import MPICH_4, MVAPICH, OPEN_MPI_4, OPEN_MPI_5, build


def run(scenarios, layout, mode="auto", mpi=OPEN_MPI_4):
    program = mpi.compiled("tests/programs/mpi_solver.c")
    printed = in_lab(layout, f"{mpi.offloaded(layout, mode)} {program} {scenarios}")
    assert all(printed.count(f"{name} is right") == layout.ranks for name in scenarios.split()), printed
    assert ", passed 0" in printed, printed
    return printed


@pytest.mark.parametrize(("ranks", "nodes"), [(6, 3), (7, 7), (12, 3), (18, 18)])
def test_every_route_gives_the_same_bits(ranks, nodes):
    quick = Layout(ranks=ranks, nodes=nodes)
    runs = [
        run("bits", layout, mode) for layout in (quick, replace(quick, delay_us=500)) for mode in ("auto", "always")
    ]
    assert len({digest for printed in runs for digest in re.findall("digest.*", printed)}) == 1
    assert re.search(f"MPI_Iallreduce +{'by the ranks, gathered' if ranks <= 8 else 'on the agent'}", runs[2])


@pytest.mark.parametrize("delay_us", [0, 500])
def test_a_programs_own_op_and_persistent_calls_work_on_every_mpi(mpi, delay_us):
    if mpi in (MPICH_4, MVAPICH):
        pytest.skip("this MPI does not run across the lab's nodes")
    run("bits user_op restarts", Layout(nodes=2, delay_us=delay_us), mpi=mpi)


@pytest.mark.parametrize("layout", [Layout(ranks=3), Layout(ranks=10, nodes=5)], ids=["1 node", "5 nodes"])
def test_a_programs_own_op_is_applied_in_rank_order(layout):
    run("user_op", layout, "always" if layout.nodes == 1 else "auto")


@pytest.mark.parametrize("ranks", [8, 12], ids=["over MPI", "on the agents"])
def test_a_posted_sum_crosses_a_slow_network_while_every_rank_is_stopped(ranks):
    run("frozen", Layout(ranks=ranks, nodes=4, delay_us=500))


def test_a_nodes_ranks_make_one_post_between_them():
    assert "on the agent, one post for each node" in run("many", Layout(ranks=9, nodes=3))


@pytest.mark.parametrize("scenario", ["one_rank_differs", "one_node_differs"])
def test_posted_sums_that_disagree_fail_on_every_rank(scenario):
    run(scenario, Layout(ranks=12, nodes=4))


@pytest.mark.parametrize("ranks", [4, 12], ids=["over MPI", "on the agents"])
def test_a_death_ends_the_wait_for_a_posted_sum(ranks):
    if not OPEN_MPI_5.tool("mpirun").exists():
        pytest.skip("it needs micromamba, to install Open MPI 5")
    tolerant, layout = replace(OPEN_MPI_5, options="--with-ft ulfm"), Layout(ranks=ranks, nodes=2 if ranks < 8 else 3)
    program = tolerant.compiled("tests/programs/mpi_solver.c")
    printed = attempt(layout, f"{tolerant.offloaded(layout, 'auto')} {program} one_rank_dies").stdout
    assert printed.count("the wait failed") == ranks - 1, printed


@pytest.mark.parametrize("scope", ["RTLD_LOCAL", "RTLD_GLOBAL"])
def test_a_process_with_no_mpi_reaches_its_own_stand_ins(scope):
    library = build(Path("/usr/bin/gcc"), "tests/programs/serial_solver.c", "-shared -fPIC")
    script = f'import ctypes; print(ctypes.CDLL("{library}", ctypes.{scope}).solve())'
    assert in_lab(Layout(), f"{quoted(DPUCOLL)} run --mpi -- {sys.executable} -c '{script}'").strip() == "42"
