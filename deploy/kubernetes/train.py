"""An ordinary DDP program. Only the import and the backend's name are dpucoll's."""

import dpucoll.torch  # noqa: F401
import torch
import torch.distributed as dist

dist.init_process_group("dpucoll")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1024, 1024))
optimiser = torch.optim.SGD(model.parameters(), lr=1.0)
for _ in range(20):
    optimiser.zero_grad()
    loss = model(torch.randn(64, 1024)).square().mean()
    loss.backward()
    optimiser.step()
print(f"rank {dist.get_rank()} ends with a loss of {loss.item():.3f}")
dist.destroy_process_group()
