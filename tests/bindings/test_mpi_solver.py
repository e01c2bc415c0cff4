"""Small reductions across nodes, on quick networks and slow ones."""

import re
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from harness.lab import DPUCOLL, Layout, in_lab, quoted
from harness.mpi import MPICH_4, MVAPICH, OPEN_MPI_4, build


def run(scenarios, layout, mode="auto", mpi=OPEN_MPI_4):
    program = mpi.compiled("tests/programs/mpi_solver.c")
    printed = in_lab(layout, f"{mpi.offloaded(layout, mode)} {program} {scenarios}")
    assert all(printed.count(f"{name} is right") == layout.ranks for name in scenarios.split()), printed
    assert ", passed 0" in printed, printed
    return printed


@pytest.mark.parametrize(("ranks", "nodes"), [(6, 3), (7, 7), (18, 18)])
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


@pytest.mark.parametrize("scope", ["RTLD_LOCAL", "RTLD_GLOBAL"])
def test_a_process_with_no_mpi_reaches_its_own_stand_ins(scope):
    library = build(Path("/usr/bin/gcc"), "tests/programs/serial_solver.c", "-shared -fPIC")
    script = f'import ctypes; print(ctypes.CDLL("{library}", ctypes.{scope}).solve())'
    assert in_lab(Layout(), f"{quoted(DPUCOLL)} run --mpi -- {sys.executable} -c '{script}'").strip() == "42"
