"""Ordinary memory that collectives use: it is shared with the agent, and the program cannot tell."""

import re

import pytest
from harness.lab import DPUCOLL, Layout, in_lab, quoted
from harness.mpi import OPEN_MPI_4

SOURCE = "tests/programs/heap_behaviour.c"
TWO = Layout()


def run(scenario, mode="always", before="", flags=""):
    program = OPEN_MPI_4.compiled(SOURCE, flags=f"-pthread {flags}")
    printed = in_lab(TWO, f"{before} {OPEN_MPI_4.offloaded(TWO, mode)} {program} {scenario}")
    assert printed.count(f"{scenario} is right") == 2, printed
    return printed


@pytest.mark.parametrize("mode", ["always", "auto"])
@pytest.mark.parametrize("scenario", ["forks", "resizing", "advice", "residency", "neighbours", "churn"])
def test_shared_memory_behaves_as_private_memory(scenario, mode):
    run(scenario, mode)


def test_peak_memory_grows_by_at_most_a_tenth_and_64_mib():
    printed = run("peak"), run("peak", before="DPUCOLL_HEAP=off")
    shared, copied = (max(map(int, re.findall(r"peak of (\d+)", text))) for text in printed)
    assert shared <= 1.1 * copied + 64


def test_the_heap_is_shared_and_the_stack_and_static_data_are_copied():
    assert run("places").count("the heap was shared") == 2


@pytest.mark.parametrize(
    ("before", "flags"),
    [
        ("DPUCOLL_HEAP=off", ""),
        ("LD_PRELOAD=libjemalloc.so.2", ""),
        ("", "-l:libjemalloc.so.2"),
        ("LD_PRELOAD=libtcmalloc_minimal.so.4", ""),
        ("ASAN_OPTIONS=detect_leaks=0", "-fsanitize=address"),
    ],
    ids=["the setting", "jemalloc", "jemalloc, linked", "tcmalloc", "AddressSanitizer"],
)
def test_another_allocators_memory_is_copied(before, flags):
    assert run("places", before=before, flags=flags).count("the heap was copied") == 2


@pytest.mark.parametrize(
    "container",
    ["", "unshare --pid --fork --mount-proc", "unshare --user --map-root-user --pid --fork --mount-proc --net"],
    ids=["no container", "PID and mount", "user and network too"],
)
def test_another_users_agent_shares_the_heap_of_ranks_in_a_container(container):
    agent = "setpriv --reuid 65534 --regid 65534 --clear-groups /mnt/dpucoll-agent"
    start = f"mount -t tmpfs tmpfs /mnt; cp {quoted(DPUCOLL)}-agent /mnt; DPUCOLL_HOST__LISTEN=/mnt/socket {agent} &"
    job = f"{OPEN_MPI_4.tool('mpirun')} -n 2 --oversubscribe {quoted(DPUCOLL)} run --mpi --"
    job += f" {OPEN_MPI_4.compiled(SOURCE, flags='-pthread ')} places"
    settings = "DPUCOLL_AGENT=/mnt/socket DPUCOLL_MPI_OFFLOAD=always"
    line = (
        f'{start} until [ -e /mnt/socket ]; do sleep 0.1; done; {settings} {container} sh -c "ip link set lo up; {job}"'
    )
    assert in_lab(TWO, line).count("the heap was shared") == 2
