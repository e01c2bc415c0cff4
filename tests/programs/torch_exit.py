"""Ends while another thread is inside torch, in a collective's callback."""

import threading
import time

import dpucoll.torch  # noqa: F401
import torch
import torch.distributed as dist
from lines import say

dist.init_process_group("dpucoll")
rank, has_begun = dist.get_rank(), threading.Event()


def callback(future):
    has_begun.set()
    until = time.monotonic() + 0.5
    while time.monotonic() < until:
        torch.ones(100, 100) @ torch.ones(100, 100)
    say(f"the callback saw {int(future.value()[0])}")


# Rank 0 is early, so that its callback cannot run in this thread.
time.sleep(0.5 * rank)
dist.all_reduce(torch.tensor([rank + 1]), async_op=True).get_future().then(callback)
has_begun.wait()
