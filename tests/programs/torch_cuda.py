"""CUDA tensors against Gloo: results, DDP and FSDP2, and then the speed targets. tests/gpu runs it on two ranks."""

import os
import statistics
import tempfile
import time

import dpucoll.torch  # noqa: F401
import torch
import torch.distributed as dist
from lines import say
from torch.distributed.fsdp import fully_shard

rank = int(os.environ["DPUCOLL_RANK"])
torch.cuda.set_device(rank % torch.cuda.device_count())
dist.init_process_group("dpucoll", f"file://{tempfile.gettempdir()}/cuda-{os.getppid()}", rank=rank, world_size=2)
gloo = dist.new_group(backend="gloo")


def trained(wrap):
    torch.manual_seed(0)
    model = wrap(torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(4))).cuda())
    optimiser, data = torch.optim.SGD(model.parameters(), 0.1), torch.full((8, 512), rank + 1.0, device="cuda")
    for _ in range(5):
        optimiser.zero_grad()
        loss = model(data).square().mean()
        loss.backward()
        optimiser.step()
    return loss


def seconds(work):
    times = []
    for _ in range(7):
        dist.barrier(gloo)
        torch.cuda.synchronize()
        start = time.perf_counter()
        work()
        torch.cuda.current_stream().synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


for count in 1, 1000, 5_000_003:
    ours = torch.randn(count, device="cuda") + rank
    theirs = ours.clone()
    dist.all_reduce(ours)
    dist.all_reduce(theirs, group=gloo)
    assert torch.equal(ours, theirs)
reference = trained(lambda model: torch.nn.parallel.DistributedDataParallel(model, process_group=gloo))
torch.testing.assert_close(trained(torch.nn.parallel.DistributedDataParallel), reference)
torch.testing.assert_close(trained(fully_shard), reference)

data, matrix = torch.zeros(64 << 20, device="cuda"), torch.randn(8192, 8192, device="cuda")
pinned = torch.zeros(64 << 20, pin_memory=True)
# Gloo goes first: a program that ends just after its work may abort.
gloos = seconds(lambda: dist.all_reduce(data, group=gloo))
allreduce = seconds(lambda: dist.all_reduce(data))
copy = max(seconds(lambda: pinned.copy_(data, True)), seconds(lambda: data.copy_(pinned, True)))
alone = seconds(lambda: matrix @ matrix)
beside = seconds(lambda: (dist.all_reduce(data, async_op=True), matrix @ matrix))
figures = [
    ("256 MiB allreduce: speed-up over Gloo", gloos / allreduce, 2),
    ("256 MiB allreduce: % of what the copies allow", 100 * copy / allreduce, 70),
    ("A matrix product beside it: % of its speed alone", 100 * alone / beside, 97),
]
for what, figure, target in figures if rank == 0 else ():
    say(f"| {what} | {figure:.2f} | ≥ {target} | {'met' if figure >= target else 'MISSED'} |")
dist.destroy_process_group()
