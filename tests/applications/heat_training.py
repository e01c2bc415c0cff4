"""Heat's data-parallel training of four Linear(1024, 1024) layers. It prints the loop's time and its last loss."""

import json
import time

import heat
import torch

torch.set_num_threads(1)
torch.manual_seed(0)
layers = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(4)))
optimiser = heat.optim.DataParallelOptimizer(torch.optim.SGD(layers.parameters(), lr=0.01), blocking=False)
model = heat.nn.DataParallel(layers, heat.MPI_WORLD, optimiser, blocking_parameter_updates=False)
batch = torch.randn(32, 1024, generator=torch.Generator().manual_seed(heat.MPI_WORLD.rank))


def step():
    optimiser.zero_grad()
    loss = model(batch).square().mean()
    loss.backward()
    optimiser.step()
    return loss.item()


for _ in range(3):
    step()
since = time.perf_counter()
losses = [step() for _ in range(15)]
# Only a forward pass waits for the last step's allreduces.
model(batch)
if heat.MPI_WORLD.rank == 0:
    print(json.dumps({"seconds": time.perf_counter() - since, "result": losses[-1]}))
