"""Trains with each kind of data parallelism, on Gloo and on dpucoll, and compares the losses. Four ranks."""

import os
import sys

import dpucoll.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from lines import say
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.parallel import DistributedDataParallel


def is_registered(tensor):
    for line in open("/proc/self/maps"):
        start, end = (int(address, 16) for address in line.split()[0].split("-"))
        if start <= tensor.data_ptr() < end:
            return "dpucoll-buffer" in line
    return False


def wrap(kind):
    torch.manual_seed(1)
    model = torch.nn.Sequential(
        torch.nn.Linear(16, 161), torch.nn.Tanh(), torch.nn.Linear(161, 130), torch.nn.Linear(130, 1)
    )
    if kind == "ddp":
        return DistributedDataParallel(model, bucket_cap_mb=0.01, gradient_as_bucket_view=True)
    if kind == "powersgd":
        model = DistributedDataParallel(model)
        model.register_comm_hook(powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2), powerSGD_hook.powerSGD_hook)
        return model
    if kind == "fsdp1":
        return FullyShardedDataParallel(model, device_id=torch.device("cpu"))
    mesh = (
        init_device_mesh("cpu", (2, 2), mesh_dim_names=("copy", "shard"))
        if kind == "hsdp"
        else init_device_mesh("cpu", (dist.get_world_size(),))
    )
    for module in model[2], model:
        fully_shard(module, mesh=mesh)
    if dist.get_backend() == "dpucoll":
        dpucoll.torch.use_registered_memory(model)
    return model


def train(model, steps):
    optimiser = torch.optim.SGD(model.parameters(), lr=0.02)
    generator = torch.Generator().manual_seed(dist.get_rank())
    for _ in range(steps):
        inputs = torch.randn(8, 16, generator=generator)
        optimiser.zero_grad()
        loss = (model(inputs) - inputs[:, :2].sum(1, keepdim=True)).square().mean()
        loss.backward()
        optimiser.step()
        yield loss.item()


def main(folder):
    torch.set_num_threads(1)
    losses = {}
    for backend in "gloo", "dpucoll":
        dist.init_process_group(backend, f"file://{folder}/{backend}", rank=int(os.environ["RANK"]), world_size=4)
        for kind in "ddp", "powersgd", "fsdp1", "hsdp", "fsdp2":
            model = wrap(kind)
            # PowerSGD is here for its nested futures. It amplifies rounding, so it runs only briefly.
            losses[backend, kind] = torch.tensor(list(train(model, 8 if kind == "powersgd" else 50)))
            assert torch.allclose(losses[backend, kind], losses["gloo", kind], rtol=1e-4, atol=1e-6), kind
            assert kind == "powersgd" or losses[backend, kind][-10:].mean() < losses[backend, kind][:3].mean() / 2
            if (backend, kind) == ("dpucoll", "ddp"):
                say(f"buckets registered: {is_registered(next(model.parameters()).grad)}")
        checkpoint.save(model.state_dict(), checkpoint_id=f"{folder}/saved-{backend}")
        restored = wrap("fsdp2").state_dict()
        checkpoint.load(restored, checkpoint_id=f"{folder}/saved-{backend}")
        assert all(
            torch.equal(value.full_tensor(), restored[name].full_tensor()) for name, value in model.state_dict().items()
        )
        dist.destroy_process_group()
    assert dpucoll.torch._memory.allocate.__self__.idle, "FSDP2 took nothing from the pool"
    largest = max((losses["gloo", kind] - ours).abs().max().item() for (_, kind), ours in losses.items())
    say(f"largest difference: {largest}")


if __name__ == "__main__":
    main(sys.argv[1])
