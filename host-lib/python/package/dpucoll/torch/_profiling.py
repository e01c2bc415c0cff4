"""Shows each call in torch.profiler as Gloo does: under the backend's name, with its tensors, until it has finished."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._C._autograd import _record_function_with_args_enter, _record_function_with_args_exit
from torch.autograd import profiler

from ._collectives import Collectives
from ._staging import tensors_in

# By method: its title, and which argument has its inputs.
_CALLS = {
    "barrier": ("barrier", 0),
    "allreduce": ("all_reduce", 0),
    "allreduce_coalesced": ("all_reduce", 0),
    "reduce": ("reduce", 0),
    "broadcast": ("broadcast", 0),
    "allgather": ("all_gather", 1),
    "allgather_coalesced": ("all_gather", 1),
    "all_gather_single": ("all_gather", 1),
    "all_gather_single_coalesced": ("all_gather", 1),
    "reduce_scatter": ("reduce_scatter", 1),
    "reduce_scatter_single": ("reduce_scatter", 1),
    "reduce_scatter_single_coalesced": ("reduce_scatter", 1),
    "gather": ("gather", 1),
    "gather_single": ("gather", 1),
    "scatter": ("scatter", 1),
    "alltoall": ("all_to_all", 1),
    "all_to_all_single": ("all_to_all", 1),
    "send": ("send", 0),
    "recv": ("recv", 0),
    "recv_anysource": ("recvAnySource", 0),
}


def _shown(method: Callable[..., Any], title: str, inputs: int) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(group: Collectives, *arguments: Any, **options: Any) -> Any:
        if not profiler._is_profiler_enabled:
            return method(group, *arguments, **options)
        tensors = tensors_in(arguments[inputs : inputs + 1])
        record = _record_function_with_args_enter(f"{group.title}:{title}", *tensors)
        try:
            work = method(group, *arguments, **options)
        except BaseException:
            _record_function_with_args_exit(record)
            raise
        if work.is_completed():
            _record_function_with_args_exit(record)
        else:
            torch.ops.profiler._call_end_callbacks_on_jit_fut._RecordFunction(record, work.get_future())
        return work

    return call


def enable() -> None:
    for name, method in list(vars(Collectives).items()):
        if callable(method) and method.__name__ in _CALLS:
            setattr(Collectives, name, _shown(method, *_CALLS[method.__name__]))
