"""The node engine under MPI programs with the default settings: full nodes, equal bits, and failures."""

import re
from dataclasses import replace

import pytest
from harness.lab import Layout, attempt, in_lab
from harness.mpi import OPEN_MPI_4, OPEN_MPI_5

SOURCE, FLAGS = "tests/programs/mpi_node.c", "-pthread -frounding-math -lm"


def line(scenario, layout, mpi=OPEN_MPI_4, under=""):
    return f"{mpi.offloaded(layout, 'auto')} {under} {mpi.compiled(SOURCE, flags=FLAGS)} {scenario}"


def run(scenario, layout, mpi=OPEN_MPI_4, before="", under=""):
    printed = in_lab(layout, f"{before} {line(scenario, layout, mpi, under)}")
    assert printed.count(f"{scenario} is right") == layout.ranks, printed
    return printed


@pytest.mark.parametrize("ranks", [9, 64])
def test_a_full_node_is_offloaded(ranks):
    assert "offloaded 16, passed 0" in run("full_node", Layout(ranks=ranks))


@pytest.mark.parametrize(("ranks", "nodes"), [(32, 2), (15, 3), (5, 5)])
def test_full_nodes_combine_their_ranks_first(ranks, nodes):
    printed = run("full_node", Layout(ranks=ranks, nodes=nodes))
    assert re.search(r"[34] MPI_Allreduce +by the ranks, and between nodes", printed), printed
    assert ("1 MPI_Allreduce              by the ranks, and between nodes on the agent" in printed) == (ranks > nodes)


@pytest.mark.parametrize("scenario", ["full_node", "other_traffic", "reused_handles", "changed_lists", "frozen_poster"])
def test_the_ranks_do_the_work_on_every_mpi(mpi, scenario):
    assert "by the waiting ranks" in run(scenario, Layout(ranks=3), mpi)


@pytest.mark.parametrize(
    "under",
    ["", "unshare --pid --fork", "strace -f -o /dev/null -e trace=none -e inject=process_vm_readv:error=EPERM"],
    ids=["permitted", "each rank has its own process ids", "refused"],
)
def test_the_kernels_single_copy_is_never_a_need(under):
    settings = "DPUCOLL_SINGLE_COPY_FROM=4KiB OMPI_MCA_btl=self,tcp"
    assert "offloaded 16, passed 0" in run("full_node", Layout(ranks=3), before=settings, under=under)


def test_a_small_post_finishes_for_the_others_in_a_tree_while_its_rank_is_frozen():
    assert re.search(r"MPI_Iallreduce +by the waiting ranks", run("frozen_poster", Layout(ranks=10)))


def test_equal_calls_give_equal_bits_from_any_thread():
    assert "offloaded 200, passed 0" in run("threads", Layout(ranks=4))


def test_the_callers_rounding_and_flushing_apply_whoever_computes():
    printed = run("float_modes", Layout())
    assert all(re.search(f"MPI_Iallreduce +{runner}", printed) for runner in ["on the agent", "by the waiting ranks"])


def test_calls_that_disagree_fail_on_every_rank():
    failures = re.findall("^failed: .*", run("disagreement", Layout(ranks=3)), re.MULTILINE)
    assert len(failures) == 15
    assert all("rank 1 passed broadcast of" in failure for failure in failures), failures


def test_a_sum_in_pieces_has_the_bits_of_a_whole_one_and_notices_other_counts():
    printed = run("huge_sum", Layout(ranks=8, nodes=2))
    assert re.search("4 MPI_Allreduce +by the ranks, and between nodes on the agent", printed), printed


def test_sums_that_disagree_between_nodes_fail_on_every_rank():
    printed = run("sum_disagreement", Layout(ranks=8, nodes=4))
    assert printed.count("failed: dpucoll: ") == 8
    assert "passed allreduce of 3 i32" in printed


@pytest.mark.parametrize("size", ["small", "large"])
@pytest.mark.parametrize("layout", [Layout(ranks=3), Layout(ranks=8, nodes=2)], ids=["1 node", "2 nodes"])
def test_a_dead_rank_is_an_error_that_names_it(size, layout):
    if not OPEN_MPI_5.tool("mpirun").exists():
        pytest.skip("it needs micromamba, to install Open MPI 5")
    tolerant = replace(OPEN_MPI_5, options="--with-ft ulfm")
    printed = attempt(layout, line(f"death_before_{size}", layout, tolerant)).stdout
    assert len(re.findall(r"^failed: .*rank 1 .*has ended", printed, re.MULTILINE)) == layout.ranks - 1, printed
