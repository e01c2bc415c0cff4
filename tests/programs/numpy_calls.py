"""The package on NumPy arrays, on three ranks."""

import os
import signal
import threading

import dpucoll
import numpy as np
import pytest
from lines import say

session = dpucoll.Session()
team = session.world()
rank, ranks = team.rank, range(3)


def of(owner, count=6):
    return np.arange(count) + 10.0 * owner


def check(request, got, wanted):
    request.wait()
    np.testing.assert_array_equal(got, wanted)


registered = session.zeros((1000, 300), np.float32)
registered += rank
check(team.allreduce(registered, op="avg"), registered, 1)
check(team.allreduce(of(rank) * 1j, out := np.empty(6, complex)), out, 3j * of(1))
check(team.reduce(out := of(rank), root=0, op="max"), out, of(rank or 2))
check(team.broadcast(out := np.array([str(rank) * 3]), root=1), out, ["111"])
check(team.allgather(of(rank, rank), out := np.empty(3), counts=ranks), out, [10, 20, 21])
check(team.reduce_scatter(of(rank), out := np.empty(2)), out, 3 * of(1).reshape(3, 2)[rank])
check(team.alltoall(out := of(rank, 3)), out, rank + 10 * np.arange(3))
check(team.scatter(of(0, 3), out := np.empty(rank), root=0, counts=ranks), out, [[], [0], [1, 2]][rank])
check(team.gather(of(rank, 1), out := np.zeros(3), root=2), out, [0, 10, 20] if rank == 2 else 0)
team.send(of(rank, 100_000), to=(rank + 1) % 3)
check(team.receive(out := np.empty(100_000), source=(rank - 1) % 3), out, of((rank - 1) % 3, 100_000))
assert team.split(rank % 2).size == 2 - rank % 2

for wrong, cause in (
    (of(0)[::2], "contiguous"),
    ([1], "not list"),
    (np.frombuffer(b"12345678"), "read-only"),
    (np.array(["a"]), "not defined"),
):
    with pytest.raises(dpucoll.Error, match=cause):
        team.allreduce(wrong)

# Another thread must run, and Ctrl-C must get through, while this one waits.
request = team.barrier() if rank == 0 else None
if request:
    threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        request.wait()
    assert not request.test()
session.world()
(request or team.barrier()).wait()

with pytest.raises(dpucoll.Error, match="passed allreduce of") as caught:
    team.allreduce(of(rank, 1 + rank)).wait()
assert caught.value.kind == "mismatch"
shrunk = team.shrink()
assert (shrunk.ranks, shrunk.completed) == ([0, 1, 2], 11)
grown, ranks = shrunk.team.grow(1), np.ones(1)
request = grown.team.allreduce(ranks)
if rank == 0:
    dpucoll.Session().join(grown.id, 3, 4).allreduce(np.ones(1)).wait()
request.wait()
assert (ranks[0], grown.team.rank) == (4, rank)
say("all right")
