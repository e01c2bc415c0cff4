"""torch_observed.py BACKEND SCENARIO FOLDER, under torchrun: what torch's own tools see of the calls."""

import importlib
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist
from lines import say

LATE_SECONDS = 0.3


def profile():
    tensor = torch.ones(5, 7)
    with torch.profiler.profile(record_shapes=True) as profiler:
        dist.barrier()
        time.sleep(LATE_SECONDS * rank)
        work = dist.all_reduce(tensor, async_op=True)
        time.sleep(3 * LATE_SECONDS * (1 - rank))
        work.wait()
        dist.broadcast(tensor[0], 1)
        dist.all_gather_into_tensor(torch.empty(6), torch.ones(3))
        dist.send(tensor, 1) if rank == 0 else dist.recv(tensor, 0)
    ours = [event for event in profiler.events() if event.name.startswith(("gloo:", "dpucoll:"))]
    seen = {event.name.partition(":")[2]: event for event in ours}
    expected = {"barrier": [], "all_reduce": [[5, 7]], "broadcast": [[7]], "all_gather": [[3]]}
    assert {name: event.input_shapes for name, event in seen.items()} == expected | {
        ("send", "recv")[rank]: [[5, 7]]
    }, seen
    # It lasts until the late rank has come, and not until it is waited for.
    assert rank or LATE_SECONDS / 2 < seen["all_reduce"].cpu_time_total / 1e6 < 3 * LATE_SECONDS


def hang():
    """Rank 1 never makes the third call."""
    dist.all_reduce(torch.ones(1))
    unawaited = dist.all_reduce(torch.ones(2), async_op=True)
    if rank != 1:
        threading.Thread(target=dist.broadcast, args=(torch.ones(3), 0), daemon=True).start()
    time.sleep(1.5)
    Path(folder, f"rank_{rank}").write_bytes(torch._C._distributed_c10d._dump_fr_trace(backend=backend))
    time.sleep(0.5)
    if rank == 1:
        dist.broadcast(torch.ones(3), 0)
    unawaited.wait()
    time.sleep(0.5)


backend, scenario, folder = sys.argv[1:]
if backend == "dpucoll":
    importlib.import_module("dpucoll.torch")
dist.init_process_group(backend)
rank = dist.get_rank()
globals()[scenario]()
say(f"rank {rank} is right")
