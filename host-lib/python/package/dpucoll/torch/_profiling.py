"""Shows each call in torch.profiler as Gloo does: under the backend's name, with its tensors, until it has finished."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch._C._autograd import _record_function_with_args_enter, _record_function_with_args_exit
from torch.autograd import profiler

from ._collectives import Collectives
from ._staging import tensors_in
from ._work import Work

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


def _end_on_another_thread(ended: torch.futures.Future[None]) -> None:
    """That is how the profiler tells an asynchronous event, which it keeps out of the caller's own time."""
    thread = threading.Thread(target=ended.set_result, args=(None,))
    thread.start()
    thread.join()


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
        ended: torch.futures.Future[None] = torch.futures.Future()
        torch.ops.profiler._call_end_callbacks_on_jit_fut._RecordFunction(record, ended)
        if work.is_completed():
            _end_on_another_thread(ended)
        elif isinstance(work, Work):
            work.do_before_result(lambda: _end_on_another_thread(ended))
        else:
            work.get_future().add_done_callback(lambda _: _end_on_another_thread(ended))
        return work

    return call


def enable() -> None:
    for name, method in list(vars(Collectives).items()):
        if callable(method) and method.__name__ in _CALLS:
            setattr(Collectives, name, _shown(method, *_CALLS[method.__name__]))
