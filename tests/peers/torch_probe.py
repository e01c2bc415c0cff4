"""Times a torch.distributed backend's allreduce as probe.c times MPI's, or a DDP step. mpirun starts its ranks."""

import importlib
import json
import os
import statistics
import sys
import time

import torch
import torch.distributed as dist


def once(tensor, sleep_s):
    tensor.fill_(dist.get_rank() + 1)
    dist.barrier()
    cpu, start = time.process_time(), time.perf_counter()
    work = dist.all_reduce(tensor, async_op=True)
    if sleep_s:
        start -= time.perf_counter()
        time.sleep(sleep_s)
        start += time.perf_counter()
    work.wait()
    times = [time.perf_counter() - start, time.process_time() - cpu]
    dist.barrier()
    assert bool((tensor == sum(range(dist.get_world_size() + 1))).all())
    return times


def medians_us(samples):
    slowest = torch.tensor(samples, dtype=torch.float64)
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    return [1e6 * statistics.median(column) for column in slowest.T.tolist()]


def allreduce(tensor, iterations):
    wall, cpu = medians_us([once(tensor, 0) for _ in range(3 + iterations)][3:])
    exposed, _ = medians_us([once(tensor, wall / 1e6) for _ in range(iterations)])
    return {"time_us": wall, "host_cpu_us": cpu, "overlap_pct": max(0, 100 - 100 * exposed / wall)}


def blocking(tensor, iterations):
    """Many calls in a row, as tensor-parallel inference makes them."""

    def batch():
        tensor.fill_(dist.get_rank())
        start = time.perf_counter()
        for _ in range(iterations):
            dist.all_reduce(tensor, dist.ReduceOp.MAX)
        assert bool((tensor == dist.get_world_size() - 1).all())
        return [(time.perf_counter() - start) / iterations]

    return {"time_us": medians_us([batch() for _ in range(5)])[0]}


def ddp(size, iterations):
    layers = [torch.nn.Linear(1024, 1024) for _ in range(size >> 22)]
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
    optimiser = torch.optim.SGD(model.parameters(), lr=0.01)

    def step():
        dist.barrier()
        cpu, start = time.process_time(), time.perf_counter()
        optimiser.zero_grad()
        model(torch.ones(8, 1024)).square().mean().backward()
        optimiser.step()
        return [time.perf_counter() - start, time.process_time() - cpu]

    wall, cpu = medians_us([step() for _ in range(3 + iterations)][3:])
    return {"time_us": wall, "host_cpu_us": cpu}


def main(backend, what, size, iterations, memory):
    torch.set_num_threads(1)
    ours = importlib.import_module("dpucoll.torch") if backend == "dpucoll" else torch
    rank, ranks = (int(os.environ[f"OMPI_COMM_WORLD_{name}"]) for name in ("RANK", "SIZE"))
    dist.init_process_group(backend, "tcp://198.18.0.1:29500", rank=rank, world_size=ranks)
    if what == "ddp":
        figures = ddp(int(size), int(iterations))
    elif what == "blocking":
        figures = blocking(torch.empty(int(size) // 4), int(iterations))
    else:
        figures = allreduce((ours if memory == "library" else torch).empty(int(size) // 4), int(iterations))
    if rank == 0:
        print(json.dumps(figures))
    if backend == "gloo":
        # Its threads abort if Python ends before they have dropped their tensors.
        time.sleep(0.5)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
