"""Importing this registers the torch.distributed backend "dpucoll"."""

import os
from collections.abc import Sequence

import torch
import torch.distributed as dist

from .._arrays import USES_CUDA
from .._error import Error
from . import _cuda, _profiling
from ._backend import DEVICES, create, keep_shrunk_groups, new_group
from ._collectives import Collectives
from ._gloo import serve_gloo
from ._memory import allocate

__all__ = ["empty", "new_group", "set_wire", "use_registered_memory"]

dist.Backend.register_backend(
    "dpucoll", lambda options, _: create(options, "dpucoll"), extended_api=True, devices=DEVICES
)
keep_shrunk_groups()
if USES_CUDA:
    _cuda.enable()
_profiling.enable()
if os.environ.get("DPUCOLL_SERVE_GLOO") == "1":
    serve_gloo()


def empty(shape: int | Sequence[int], *, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """A tensor in registered memory, which the agent reaches fastest."""
    size = torch.Size([shape] if isinstance(shape, int) else shape)
    return allocate(size.numel(), dtype).view(size)


def set_wire(wire: str, group: dist.ProcessGroup | None = None) -> None:
    """The group's later sums and averages of float32 travel between nodes as exact, bf16 or fp8. All ranks call it."""
    group = group or dist.distributed_c10d._get_default_group()
    backend = group._get_backend(torch.device("cpu"))
    if not isinstance(backend, Collectives):
        raise Error("dpucoll: that group has another backend")
    backend.team.set_wire(wire)


def use_registered_memory(model: torch.nn.Module) -> None:
    """After `fully_shard`: puts FSDP2's all-gather and reduce-scatter buffers in registered memory."""
    for module in model.modules():
        if enable := getattr(module, "set_allocate_memory_from_process_group_for_comm", None):
            enable(True)
