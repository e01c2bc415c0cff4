"""With the default settings, a program's memory stays its own."""

import pytest
from harness.lab import DPUCOLL, Layout, in_lab, quoted
from harness.mpi import OPEN_MPI_4

SOURCE = "tests/programs/mpi_memory.c"
TWO = Layout()


def run(scenario, mpi=OPEN_MPI_4, before="", under="", flags=""):
    program = mpi.compiled(SOURCE, flags=f"-pthread {flags}")
    printed = in_lab(TWO, f"{before} {mpi.offloaded(TWO, 'auto')} {under} {program} {scenario}")
    assert printed.count(f"{scenario} is right") == 2, printed
    return printed


def test_pages_stay_where_they_are_and_private():
    printed = run("pages")
    assert all(part in printed for part in ["offloaded 8, passed 0", "on the agent", "by the waiting ranks"])


def test_alloc_mem_gives_library_buffers_only_by_name(mpi):
    assert "offloaded 12, passed 0" in run("alloc_mem", mpi)


def test_many_communicators_take_bounded_memory_and_no_files_and_a_child_has_no_segment():
    run("many_communicators")


def test_fork_does_not_wait_for_a_thread_that_allocates():
    run("forks")


def test_results_are_defined_under_valgrind():
    printed = run("memcheck", under="valgrind -q")
    assert all(part in printed for part in ["on the agent", "by the waiting ranks"])


def test_a_program_runs_under_address_sanitizer():
    assert "offloaded 8, passed 0" in run("pages", before="ASAN_OPTIONS=detect_leaks=0", flags="-fsanitize=address")


@pytest.mark.parametrize(
    "container",
    ["", "unshare --pid --fork --mount-proc", "unshare --user --map-root-user --pid --fork --mount-proc --net"],
    ids=["no container", "PID and mount", "user and network too"],
)
def test_ranks_in_a_container_use_the_engine_beside_another_users_agent(container):
    agent = "setpriv --reuid 65534 --regid 65534 --clear-groups /mnt/dpucoll-agent"
    start = f"mount -t tmpfs tmpfs /mnt; cp {quoted(DPUCOLL)}-agent /mnt; DPUCOLL_HOST__LISTEN=/mnt/socket {agent} &"
    job = f"{OPEN_MPI_4.tool('mpirun')} -n 2 --oversubscribe {quoted(DPUCOLL)} run --mpi --"
    job += f" {OPEN_MPI_4.compiled(SOURCE, flags='-pthread ')} alloc_mem"
    settings = "DPUCOLL_AGENT=/mnt/socket DPUCOLL_MPI_REPORT=1"
    line = (
        f'{start} until [ -e /mnt/socket ]; do sleep 0.1; done; {settings} {container} sh -c "ip link set lo up; {job}"'
    )
    printed = in_lab(TWO, line)
    assert all(part in printed for part in ["offloaded 12, passed 0", "on the agent", "by the waiting ranks"])
