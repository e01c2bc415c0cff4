"""Times a torch.distributed backend's allreduce as probe.c times MPI's. mpirun starts its ranks."""

import json
import os
import statistics
import sys
import time

import torch
import torch.distributed as dist


def once(tensor: torch.Tensor, sleep_s: float) -> list[float]:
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


def medians_us(samples: list[list[float]]) -> list[float]:
    slowest = torch.tensor(samples, dtype=torch.float64)
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    return [1e6 * statistics.median(column) for column in slowest.T.tolist()]


def allreduce(tensor: torch.Tensor, iterations: int) -> dict[str, float]:
    wall, cpu = medians_us([once(tensor, 0) for _ in range(3 + iterations)][3:])
    exposed, _ = medians_us([once(tensor, wall / 1e6) for _ in range(iterations)])
    return {"time_us": wall, "host_cpu_us": cpu, "overlap_pct": max(0, 100 - 100 * exposed / wall)}


def main(backend: str, size: str, iterations: str) -> None:
    torch.set_num_threads(1)
    rank, ranks = (int(os.environ[f"OMPI_COMM_WORLD_{name}"]) for name in ("RANK", "SIZE"))
    dist.init_process_group(backend, "tcp://198.18.0.1:29500", rank=rank, world_size=ranks)
    figures = allreduce(torch.empty(int(size) // 4), int(iterations))
    if rank == 0:
        print(json.dumps(figures))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
