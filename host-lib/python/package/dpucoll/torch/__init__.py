"""Importing this registers the torch.distributed backend "dpucoll", for CPU tensors."""

import os
from collections.abc import Sequence

import torch
import torch.distributed as dist

from ._backend import create
from ._gloo import serve_gloo
from ._memory import allocate

__all__ = ["empty", "use_registered_memory"]

dist.Backend.register_backend("dpucoll", create, devices=["cpu"])
if os.environ.get("DPUCOLL_SERVE_GLOO") == "1":
    serve_gloo()


def empty(shape: int | Sequence[int], *, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """A tensor in registered memory, which the agent reaches fastest."""
    size = torch.Size([shape] if isinstance(shape, int) else shape)
    return allocate(size.numel(), dtype).view(size)


def use_registered_memory(model: torch.nn.Module) -> None:
    """After `fully_shard`: puts FSDP2's all-gather and reduce-scatter buffers in registered memory."""
    for module in model.modules():
        if enable := getattr(module, "set_allocate_memory_from_process_group_for_comm", None):
            enable(True)
