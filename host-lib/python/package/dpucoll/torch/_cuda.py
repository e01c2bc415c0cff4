"""CUDA tensors, by NCCL's rules: a group's collectives run on a stream of its own, and waiting blocks no host thread."""

import functools
import weakref
from collections import deque
from collections.abc import Callable
from contextvars import ContextVar
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from .._error import Error
from ._collectives import Collectives
from ._staging import tensors_in
from ._work import Work

_TRANSFERS = ("send", "recv", "recv_anysource")
_is_nested = ContextVar("is_nested", default=False)


class _Lane:
    """One group's stream on one GPU, and the works whose outcome nobody has seen."""

    def __init__(self, device: torch.device) -> None:
        self.stream = torch.cuda.Stream(device, priority=-1)  # type: ignore[no-untyped-call]
        self.unseen: deque[Work] = deque()

    def raise_failure(self) -> None:
        while self.unseen and self.unseen[0].is_completed():
            self.unseen.popleft().wait()


_lanes: weakref.WeakKeyDictionary[Collectives, dict[torch.device, _Lane]] = weakref.WeakKeyDictionary()


class _StreamWork(dist.Work):
    def __init__(self, outcome: Work, lane: _Lane) -> None:
        super().__init__()
        self._outcome, self._lane = outcome, lane
        self._passed = lane.stream.record_event()
        self._future: torch.futures.Future[Any] = torch.futures.Future(devices=[lane.stream.device])
        # It notes the current stream, which is the lane's, for its callbacks to wait for.
        self._future.set_result(outcome.outputs)

    def wait(self, timeout: timedelta | None = None) -> bool:
        """Only with a timeout does it block the host."""
        self.synchronize()
        if timeout:
            self._outcome.wait(timeout)
        self._lane.raise_failure()
        return True

    def synchronize(self) -> None:
        torch.cuda.current_stream(self._lane.stream.device).wait_event(self._passed)

    def is_completed(self) -> bool:
        return self._outcome.is_completed() and bool(self._passed.query())

    def is_success(self) -> bool:
        return self._outcome.is_success()

    def exception(self) -> Error | None:
        return self._outcome.exception()

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self._outcome.outputs

    def get_future(self) -> torch.futures.Future[Any]:
        return self._future


def _in_lane(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(group: Collectives, *arguments: Any, **options: Any) -> Any:
        tensors = [tensor for tensor in tensors_in((arguments, tuple(options.values()))) if tensor.is_cuda]
        # One call is often written with another. Its stream cannot show that, since torch hands out the same few.
        if not tensors or _is_nested.get():
            return method(group, *arguments, **options)
        device, lanes = tensors[0].device, _lanes.setdefault(group, {})
        if method.__name__ in _TRANSFERS or any(tensor.is_sparse or tensor.device != device for tensor in tensors):
            raise Error("dpucoll: CUDA tensors must be dense and on one GPU, and cannot be sent or received")
        lane = lanes.get(device) or lanes.setdefault(device, _Lane(device))
        lane.raise_failure()
        lane.stream.wait_stream(torch.cuda.current_stream(device))
        with torch.cuda.stream(lane.stream):
            for tensor in tensors:
                tensor.record_stream(lane.stream)
            outer = _is_nested.set(True)
            try:
                outcome = method(group, *arguments, **options)
            finally:
                _is_nested.reset(outer)
            lane.unseen.append(outcome)
            work = _StreamWork(outcome, lane)
        # torch does not wait for a call that it has marked as blocking.
        if not all(getattr(argument, "asyncOp", True) for argument in (*arguments, *options.values())):
            work.synchronize()
        return work

    return call


def enable() -> None:
    for name, method in list(vars(Collectives).items()):
        if callable(method) and not method.__name__.startswith("_"):
            setattr(Collectives, name, _in_lane(method))
