"""Times each of torch.distributed's blocking calls on 3 KiB, under torchrun, and checks its result."""

import json
import statistics
import time

import torch
import torch.distributed as dist

COUNT, CALLS = 768, 100

torch.set_num_threads(1)
dist.init_process_group("gloo")
rank, size = dist.get_rank(), dist.get_world_size()
own, whole, other = torch.empty(COUNT), torch.empty(size * COUNT), torch.empty(size * COUNT)
parts, other_parts = ([torch.empty(COUNT) for _ in range(size)] for _ in range(2))
last, most = size - 1, dist.ReduceOp.MAX


def there_and_back():
    for sender in 0, 1:
        dist.send(own, 1 - rank) if rank == sender else dist.recv(own, 1 - rank)


# With the tensor that it fills, and that one's last value on rank 0.
calls = {
    "barrier": (dist.barrier, own, 0),
    "all_reduce": (lambda: dist.all_reduce(own, most), own, last),
    "reduce": (lambda: dist.reduce(own, 0, most), own, last),
    "broadcast": (lambda: dist.broadcast(own, last), own, last),
    "all_gather": (lambda: dist.all_gather(parts, own), parts[-1], last),
    "all_gather_into_tensor": (lambda: dist.all_gather_into_tensor(whole, own), whole, last),
    "reduce_scatter": (lambda: dist.reduce_scatter(own, parts, most), own, last),
    "reduce_scatter_tensor": (lambda: dist.reduce_scatter_tensor(own, whole, most), own, last),
    "gather": (lambda: dist.gather(own, None if rank else parts), parts[-1], last),
    "scatter": (lambda: dist.scatter(own, parts if rank == last else None, last), own, last),
    "all_to_all": (lambda: dist.all_to_all(other_parts, parts), other_parts[-1], last),
    "all_to_all_single": (lambda: dist.all_to_all_single(other, whole), other, last),
    "send and recv, there and back": (there_and_back, own, 0),
}
figures = {}
for name, (call, result, expected) in calls.items():
    times = []
    for _ in range(7):
        for tensor in own, whole, other, *parts, *other_parts:
            tensor.fill_(rank)
        dist.barrier()
        start = time.perf_counter()
        for _ in range(CALLS):
            call()
        times.append((time.perf_counter() - start) / CALLS)
        assert rank or result[-1] == expected, name
    figures[name] = round(1e6 * statistics.median(times), 1)
if rank == 0:
    print(json.dumps(figures))
dist.barrier()
dist.destroy_process_group()
