"""torch_regroup.py SCENARIO FOLDER: groups that change their members. It starts its own workers."""

import contextlib
import multiprocessing
import os
import signal
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist
from lines import say

PATIENCE = timedelta(seconds=20)


def total(value, group=None):
    tensor = torch.full((1000,), float(value))
    dist.all_reduce(tensor, group=group)
    return float(tensor[-1])


def train(group=None):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False), process_group=group)
    model(torch.tensor([float(dist.get_rank(group))])).backward()
    assert float(model.module.weight.grad) == (dist.get_world_size(group) - 1) / 2


def meet_again(store, uuid, worker, workers):
    store.set(f"handle/{uuid}/{worker}", dist._get_reconfigure_handle())
    handles = [store.get(f"handle/{uuid}/{other}").decode() for other in workers]
    # Reading a store's file is no part of the time.
    time.sleep(0.3 - time.time() % 0.1)
    start = time.perf_counter()
    dist._reconfigure(uuid, handles).wait()
    assert total(10**worker) == sum(10**other for other in workers)
    seconds = torch.tensor(time.perf_counter() - start)
    assert (dist.get_rank(), dist.get_world_size()) == (workers.index(worker), len(workers))
    dist.all_reduce(seconds, dist.ReduceOp.MIN)
    return handles, float(seconds)


def replace(worker, store):
    """Worker 0 dies, the others go on in another order, and worker 3 takes its place."""
    dist.init_process_group(
        "gloo", store=store, rank=min(worker, 2), world_size=3, timeout=PATIENCE, enable_reconfigure=True
    )
    if worker < 3:
        handles, _ = meet_again(store, 1, worker, [0, 1, 2])
        store.set(f"summed/{worker}", "")
        store.wait([f"summed/{other}" for other in range(3)])
        if worker == 0:
            os.kill(os.getpid(), signal.SIGKILL)
        for wrong in (lambda: total(1)), (lambda: dist._reconfigure(1, handles).wait()):
            with contextlib.suppress(RuntimeError):
                wrong()
                sys.exit("a call has succeeded with a dead worker")
        meet_again(store, 2, worker, [2, 1])
    _, seconds = meet_again(store, 3, worker, [3, 1, 2])
    if worker == 1:
        say(f'{{"time_us": {1e6 * seconds}}}')


def split(worker, store):
    dist.init_process_group("gloo", store=store, rank=worker, world_size=4, timeout=PATIENCE)
    for _ in range(2):
        part = dist.split_group(split_ranks=[[3, 0, 1]], group_desc="three")
        if worker != 2:
            assert (total(worker, part), dist.get_rank(part)) == (4, [3, 0, 1].index(worker))
            train(part)
    assert total(worker, dist.split_group(split_ranks=[[0, 1], [2, 3]])) == (1, 5)[worker // 2]


def shrink(worker, store):
    """Worker 0 has died, and worker 2 is alive and left out."""
    dist.init_process_group("gloo", store=store, rank=worker, world_size=4, timeout=PATIENCE)
    store.set(f"joined/{worker}", "")
    store.wait([f"joined/{other}" for other in range(4)])
    if worker == 0:
        os.kill(os.getpid(), signal.SIGKILL)
    if worker == 2:
        return store.wait(["done"])
    dist.shrink_group([0, 2])
    assert (total(worker), dist.get_rank(), dist.get_world_size()) == (4, worker // 2, 2)
    train()
    store.set("done", "")


def work(scenario, worker, folder):
    torch.set_num_threads(1)
    store = dist.FileStore(f"{folder}/store")
    store.set_timeout(PATIENCE)
    scenario(worker, store)
    say(f"worker {worker} is right, on {type(dist.group.WORLD._get_backend(torch.device('cpu'))).__name__}")
    store.set(f"ended/{worker}", "")
    store.wait([f"ended/{other}" for other in (1, 2, 3)])


if __name__ == "__main__":
    fork, (name, folder) = multiprocessing.get_context("fork"), sys.argv[1:]
    workers = [fork.Process(target=work, args=(globals()[name], worker, folder)) for worker in range(4)]
    for step in "start", "join":
        for process in workers:
            getattr(process, step)()
