"""torch_fault.py ddp|fsdp1|fsdp2 rank|agent|interrupt: rank 1 causes the fault in the middle of a step."""

import os
import signal
import socket
import struct
import sys
import threading

import torch
import torch.distributed as dist
from lines import say
from torch_train import train, wrap

kind, fault = sys.argv[1:]
rank = int(os.environ["DPUCOLL_RANK"])
dist.init_process_group("dpucoll", "tcp://127.0.0.1:29500", rank=rank, world_size=2)
model = wrap(kind)
list(train(model, 2))
# A fault also fails what the other rank has yet to finish of those steps, and a barrier would be the same.
store = dist.distributed_c10d._get_default_store()
store.set(f"trained {rank}", "")
store.wait([f"trained {1 - rank}"])


def own_agent():
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(os.environ["DPUCOLL_AGENT"].replace("@", "\0"))
        return struct.unpack("3i", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0]


def strike(_):
    if fault == "interrupt":
        threading.Event().wait(60) if rank else threading.Timer(0.5, os.kill, [os.getpid(), signal.SIGINT]).start()
    elif rank:
        os.kill(os.getpid() if fault == "rank" else own_agent(), signal.SIGKILL)


loss = model(torch.ones(1, 16)).sum()
loss.register_hook(strike)
try:
    try:
        loss.backward()
    finally:
        # A pending Ctrl-C is raised at the next call.
        sys.stdout.flush()
except (RuntimeError, KeyboardInterrupt) as error:
    say(f"rank {rank} caught {error!r}")
    sys.exit(3 * (rank == 0))
