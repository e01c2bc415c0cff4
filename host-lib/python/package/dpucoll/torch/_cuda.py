"""CUDA tensors, by NCCL's rules: a group's collectives run on a stream of its own, and waiting blocks no host thread."""

import functools
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable
from contextvars import ContextVar
from typing import Any

import torch

from .. import _core
from .._error import Error
from ._collectives import Collectives
from ._staging import tensors_in
from ._stream_work import StreamWork

_is_nested = ContextVar("is_nested", default=False)
_streams: weakref.WeakKeyDictionary[Collectives, dict[Hashable, torch.cuda.Stream]] = weakref.WeakKeyDictionary()
# Those of groups that have gone. torch's allocator may still name them, so none is destroyed.
_idle: defaultdict[torch.device, list[torch.cuda.Stream]] = defaultdict(list)


def _stream(group: Collectives, device: torch.device, purpose: Hashable) -> torch.cuda.Stream:
    """Not one of torch's, which hands out the same few to everyone."""
    known = _streams.setdefault(group, {})
    if (device, purpose) not in known:
        known[device, purpose] = stream = _idle[device].pop() if _idle[device] else _new_stream(device)
        weakref.finalize(group, _idle[device].append, stream)
    return known[device, purpose]


def _new_stream(device: torch.device) -> torch.cuda.Stream:
    pooled = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
    handle = _core.CudaStream.new_handle_beside(pooled.cuda_stream)
    return torch.cuda.ExternalStream(handle, device)  # type: ignore[no-untyped-call]


def _on_stream(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(group: Collectives, *arguments: Any, **options: Any) -> Any:
        given = (*arguments, *options.values())
        tensors = [tensor for tensor in tensors_in(given) if tensor.is_cuda]
        # One call is often written with another.
        if not tensors or _is_nested.get():
            return method(group, *arguments, **options)
        name, device = method.__name__, tensors[0].device
        if name == "recv_anysource" or any(tensor.is_sparse or tensor.device != device for tensor in tensors):
            raise Error("dpucoll: CUDA tensors must be dense and on one GPU, and a receive must name its sender")
        # A send finishes only with its receive, so neither may queue behind the other, or behind another rank's.
        stream = _stream(group, device, (name, given[1]) if name in ("send", "recv") else None)
        stream.wait_stream(torch.cuda.current_stream(device))
        with torch.cuda.stream(stream):
            for tensor in tensors:
                tensor.record_stream(stream)
            outer = _is_nested.set(True)
            try:
                work = StreamWork(method(group, *arguments, **options), stream, device)
            finally:
                _is_nested.reset(outer)
        # torch does not wait for a call that it has marked as blocking.
        if not all(getattr(argument, "asyncOp", True) for argument in given):
            work.wait()
        return work

    return call


def enable() -> None:
    for name, method in list(vars(Collectives).items()):
        if callable(method) and not method.__name__.startswith("_"):
            setattr(Collectives, name, _on_stream(method))
