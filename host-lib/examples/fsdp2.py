"""Trains SmolLM2-135M under FSDP2 on CPUs. With --overlap, it gathers each layer while the one before computes.

    dpucoll run --gloo -- torchrun --nproc-per-node 2 fsdp2.py --overlap

On a GPU, FSDP2 overlaps by making blocking calls on another stream. A CPU has no streams, so there each call blocks
the program, and no backend may return from it before the result is there. `overlap` has FSDP2 post them instead.
"""

import itertools
import json
import statistics
import sys
import time
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM

STEPS, BATCH, LENGTH = 4, 1, 32


def overlap(model: Any, layers: list[Any]) -> None:
    model._set_unshard_async_op(True)
    for layer, following in itertools.pairwise([model, *layers]):
        layer.set_modules_to_forward_prefetch([following])


def main() -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    model: Any = AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M", dtype=torch.float32)
    layers = list(model.model.layers)
    for module in *layers, model:
        fully_shard(module)
    if "--overlap" in sys.argv:
        overlap(model, layers)

    optimiser, generator = torch.optim.SGD(model.parameters(), 1e-4), torch.Generator().manual_seed(dist.get_rank())
    times = []
    for _ in range(STEPS):
        words, start = torch.randint(1000, (BATCH, LENGTH), generator=generator), time.perf_counter()
        optimiser.zero_grad()
        loss = model(words, labels=words).loss
        loss.backward()
        optimiser.step()
        times.append(time.perf_counter() - start)
    if dist.get_rank() == 0:
        print(json.dumps({"time_us": 1e6 * statistics.median(times[1:]), "result": loss.item()}))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
