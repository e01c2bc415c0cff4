"""Every call of torch.distributed, on three ranks, against arithmetic. It exits without destroying its groups."""

from datetime import timedelta

import dpucoll.torch
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from lines import say

dist.init_process_group("dpucoll")
rank, ranks = dist.get_rank(), range(3)


def of(owner, dtype=torch.float32):
    """Not contiguous."""
    return (torch.arange(12).reshape(2, 6) + 10 * owner).to(dtype).T


def same(got, wanted):
    torch.testing.assert_close(got, wanted, rtol=0, atol=0)


def refused(cause, call, *arguments, **keywords):
    try:
        call(*arguments, **keywords)
    except (RuntimeError, TimeoutError) as error:
        if cause in str(error):
            return
        raise
    raise AssertionError(f"{call} was not refused")


for dtype in torch.float32, torch.bfloat16, torch.int64, torch.complex64:
    for op, wanted in (dist.ReduceOp.SUM, 3 * of(1, dtype)), (dist.ReduceOp.AVG, of(1, dtype)):
        dist.all_reduce(tensor := 3 * of(rank, dtype), op)
        same(tensor, 3 * wanted) if dtype != torch.bfloat16 else torch.testing.assert_close(tensor, 3 * wanted)
for dtype in torch.float8_e4m3fn, torch.float8_e5m2:
    codes = torch.arange(1 << 16)
    operands = [part.to(torch.uint8).view(dtype) for part in (codes % 256, codes // 256)]
    first_two = dist.new_group([0, 1])
    if rank < 2:
        dist.all_reduce(tensor := operands[rank].clone(), group=first_two)
        exact = operands[0].float() + operands[1].float()
        wanted = (exact.clamp(-448, 448) if dtype == torch.float8_e4m3fn else exact).to(dtype).float()
        torch.testing.assert_close(tensor.float(), wanted, rtol=0, atol=0, equal_nan=True)
dist.all_reduce(flags := torch.tensor([rank == 1, False, True]))
same(flags, torch.tensor([True, False, True]))
future = dist.all_reduce(of(rank), dist.ReduceOp.MAX, async_op=True).get_future()
same(future.then(lambda done: done.value()[0] + 1).wait(), of(2) + 1)
dist.reduce(tensor := of(rank), 1, dist.ReduceOp.MIN)
same(tensor, of(0 if rank == 1 else rank))
dist.broadcast(tensor := of(rank), 2)
same(tensor, of(2))

dist.all_gather(every := [torch.empty(owner + 1, 2) for owner in ranks], of(rank)[: rank + 1])
same(every, [of(owner)[: owner + 1] for owner in ranks])
dist.all_gather_into_tensor(tensor := dpucoll.torch.empty((18, 2)), of(rank))
same(tensor, torch.cat([of(owner) for owner in ranks]))
dist.reduce_scatter(tensor := torch.empty(2, 2), list(of(rank).chunk(3)))
same(tensor, 3 * of(1).chunk(3)[rank])
dist.gather(of(rank), every := [of(9) for _ in ranks] if rank == 1 else None, 1)
assert rank != 1 or all(torch.equal(every[owner], of(owner)) for owner in ranks)
dist.scatter(tensor := of(9), [of(owner) for owner in ranks] if rank == 2 else None, 2)
same(tensor, of(rank))
dist.all_to_all(every := [torch.empty(2, 2) for _ in ranks], list(of(rank).chunk(3)))
same(every, [of(owner).chunk(3)[rank] for owner in ranks])
dist.all_to_all_single(tensor := torch.empty(3 * rank + 3, 2), of(rank), [rank + 1] * 3, [1, 2, 3])
same(tensor, torch.cat([of(owner).split([1, 2, 3])[rank] for owner in ranks]))

world = dist.group.WORLD
same(functional.all_reduce(of(rank), "sum", world) + 0, 3 * of(1))
same([part + 0 for part in functional.all_reduce_coalesced([of(rank), -of(rank)], "max", world)], [of(2), -of(0)])
same(functional.all_gather_tensor(of(rank), 0, world) + 0, torch.cat([of(owner) for owner in ranks]))
same(functional.reduce_scatter_tensor(of(rank).contiguous(), "sum", 0, world) + 0, 3 * of(1).chunk(3)[rank])
same(functional.all_to_all_single(torch.full([3], rank), None, None, world) + 0, torch.arange(3))

dist.all_gather_object(every := [None] * 3, {"rank": "x" * rank})
assert every == [{"rank": "x" * owner} for owner in ranks]
dist.broadcast_object_list(objects := [rank, "text"], 1)
dist.scatter_object_list(own := [None], ["a", "bb", "ccc"], 0)
assert (objects, len(own[0])) == ([1, "text"], rank + 1)

ring = [dist.P2POp(dist.isend, of(rank), (rank + 1) % 3), dist.P2POp(dist.irecv, tensor := of(9), (rank - 1) % 3)]
assert all(work.wait() for work in dist.batch_isend_irecv(ring))
same(tensor, of((rank - 1) % 3))
pair = dist.new_group([0, 2])
if rank != 1:
    (dist.send if rank else dist.recv)(tensor := of(rank), 2 - rank, pair, tag=5)
    dist.all_reduce(tensor, group=pair)
    same(tensor, 2 * of(2))

# From 2.16 a call passes through torch's dispatcher, which refuses a sparse broadcast itself, as it does for Gloo.
dispatched = type(world) is dist.ProcessGroup
only_all_reduce = "only torch.distributed.all_reduce takes sparse"
refused("from the 'SparseCPU' backend" if dispatched else only_all_reduce, dist.broadcast, of(rank).to_sparse(), 0)
session = dpucoll.Session()
alone = session.join(session.new_team_id(), 0, 1)
refused(only_all_reduce, alone.allreduce, of(rank).to_sparse())
refused("only CPU tensors", alone.allreduce, torch.empty(1, device="meta"))

# Before 2.16, torch lets only Gloo have the function, though any group has the method.
barrier = dist.monitored_barrier if dispatched else lambda group, timeout: group.monitored_barrier(timeout)
slow, watched = dist.new_group(timeout=timedelta(seconds=1)), dist.new_group()
barrier(watched, timedelta(seconds=60))
dist.barrier(watched)
if rank < 2:
    work = dist.all_reduce(of(rank), group=slow, async_op=True)
    refused("has not finished after", work.wait, timedelta(milliseconds=1))
    refused("rank 2 did not arrive", work.get_future().wait)
    refused("rank 2 did not arrive", barrier, watched, timedelta(seconds=1))
dist.barrier()
# Nobody else posts this one, and its future is still pending at exit.
dist.irecv(of(rank), (rank + 1) % 3).get_future()
say("all right")
