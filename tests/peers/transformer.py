"""Trains a small transformer with DDP, and prints a step's time and the last losses. mpirun starts its ranks."""

import importlib
import json
import os
import statistics
import sys
import time

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook

WORDS, WIDTH, LAYERS, LENGTH, BATCH = 512, 256, 4, 32, 4


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.read = torch.nn.Embedding(WORDS, WIDTH), torch.nn.Linear(WIDTH, WORDS)
        self.place = torch.nn.Parameter(torch.zeros(LENGTH, WIDTH))
        self.layers = torch.nn.ModuleList(
            torch.nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0.0, batch_first=True, norm_first=True)
            for _ in range(LAYERS)
        )

    def forward(self, words):
        state, mask = self.embed(words) + self.place, torch.nn.Transformer.generate_square_subsequent_mask(LENGTH)
        for layer in self.layers:
            state = layer(state, mask, is_causal=True)
        return self.read(state)


def text(generator):
    """Each word has four equally likely successors, so the best loss is ln 4."""
    words = [torch.randint(WORDS, (BATCH,), generator=generator)]
    for _ in range(LENGTH):
        words.append((5 * words[-1] + torch.randint(4, (BATCH,), generator=generator)) % WORDS)
    return torch.stack(words, 1)


def main(backend, wire, steps):
    torch.set_num_threads(1)
    ours = importlib.import_module("dpucoll.torch") if backend == "dpucoll" else None
    rank, ranks = (int(os.environ[f"OMPI_COMM_WORLD_{name}"]) for name in ("RANK", "SIZE"))
    dist.init_process_group(backend, "tcp://198.18.0.1:29500", rank=rank, world_size=ranks)
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(Model())
    if ours:
        ours.set_wire(wire)
    elif wire == "bf16":
        # DDP refuses the hook by its name where there is no GPU.
        model.register_comm_hook(None, lambda state, bucket: bf16_compress_hook(state, bucket))
    optimiser, generator = torch.optim.AdamW(model.parameters(), 5e-4, fused=True), torch.Generator().manual_seed(rank)
    times, losses = [], []
    for _ in range(int(steps)):
        words, start = text(generator), time.perf_counter()
        optimiser.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(words[:, :-1]).flatten(0, 1), words[:, 1:].flatten())
        loss.backward()
        optimiser.step()
        times.append(time.perf_counter() - start)
        losses.append(loss.item())
    if rank == 0:
        print(json.dumps({"time_us": 1e6 * statistics.median(times[3:]), "loss": statistics.mean(losses[-10:])}))
    if backend == "gloo":
        # Its threads abort if Python ends before they have dropped their tensors.
        time.sleep(0.5)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
