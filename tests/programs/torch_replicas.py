"""torch_replicas.py gloo|ours FOLDER: torchft trains two replicas, of which one is killed and rejoins."""

import importlib
import logging
import multiprocessing
import os
import signal
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import torchft
from lines import say
from torchft.coordination import LighthouseServer

PATIENCE = timedelta(seconds=30)
KILLED_AT, TOGETHER_FOR = 5, 5


def replica(name, is_doomed, lighthouse, kind, folder):
    logging.disable()
    torch.set_num_threads(1)
    torch.manual_seed(os.getpid())
    model = torch.nn.Linear(4, 1)
    make = (
        importlib.import_module("dpucoll.torch.ft").ProcessGroupDpucoll if kind == "ours" else torchft.ProcessGroupGloo
    )
    group, store = make(PATIENCE), dist.TCPStore("localhost", 0, is_master=True, wait_for_workers=False)
    manager = torchft.Manager(
        group,
        model.load_state_dict,
        model.state_dict,
        min_replica_size=1,
        use_async_quorum=False,
        rank=0,
        world_size=1,
        store_addr="localhost",
        store_port=store.port,
        lighthouse_addr=lighthouse,
        replica_id=name,
        hostname="localhost",
    )
    trained = torchft.DistributedDataParallel(manager, model)
    optimiser = torchft.Optimizer(manager, torch.optim.SGD(model.parameters(), 0.05))
    while not Path(folder, f"end-{manager.current_step()}").exists():
        optimiser.zero_grad()
        data = torch.randn(16, 4)
        (trained(data) - data.sum(1, keepdim=True)).square().mean().backward()
        optimiser.step()
        if manager.num_participants() == 2 and is_doomed and manager.current_step() >= KILLED_AT:
            os.kill(os.getpid(), signal.SIGKILL)
        if manager.num_participants() == 1 and Path(folder, "killed").exists():
            Path(folder, "alone").touch()
        if manager.num_participants() == 2 and Path(folder, "alone").exists():
            Path(folder, f"end-{manager.current_step() + TOGETHER_FOR}").touch()
        time.sleep(0.02)
    served_by = type(group.parent._get_backend(torch.device("cpu"))).__name__
    say(f"on {served_by}, step {manager.current_step()} has {model.weight.tolist()}")
    time.sleep(0.5)
    os._exit(0)


if __name__ == "__main__":
    kind, folder = sys.argv[1:]
    server = LighthouseServer("127.0.0.1:0", 1, join_timeout_ms=100, quorum_tick_ms=20, heartbeat_timeout_ms=1000)
    address = f"http://localhost:{server.address().rpartition(':')[2]}"

    def start(name, is_doomed=False):
        process = multiprocessing.get_context("spawn").Process(
            target=replica, args=(name, is_doomed, address, kind, folder)
        )
        process.start()
        return process

    survivor = start("first")
    start("second", is_doomed=True).join()
    Path(folder, "killed").touch()
    while survivor.is_alive() and not Path(folder, "alone").exists():
        time.sleep(0.05)
    start("second").join()
    survivor.join()
