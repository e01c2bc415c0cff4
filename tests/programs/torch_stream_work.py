"""What a program learns of a collective that fails on a stream. torch's CPU streams stand in for CUDA's."""

import sys
import time

import dpucoll.torch  # noqa: F401
import torch
import torch.distributed as dist
from dpucoll.torch._stream_work import StreamWork
from lines import say

dist.init_process_group("dpucoll")
rank, cpu, aside = dist.get_rank(), torch.device("cpu"), dist.new_group()
backend = dist.group.WORLD._get_backend(cpu)


def post(values):
    return StreamWork(backend.allreduce([values], dist.AllreduceOptions()), torch.cpu.Stream(), cpu)


assert post(torch.ones(100_000)).get_future().wait()[0].eq(2).all()
if rank == 1:
    dist.barrier(aside)
    backend.abort()
    time.sleep(0 if sys.argv[1] == "future" else 60)
elif sys.argv[1] == "future":
    future = post(torch.ones(100_000)).get_future()
    assert not future.done()
    dist.barrier(aside)
    try:
        future.wait()
    except RuntimeError as error:
        say(f"the future raised: {error}")
else:
    post(torch.ones(100_000)).wait()
    dist.barrier(aside)
    time.sleep(60)
