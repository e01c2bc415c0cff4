"""The short way for a call that torch waits for at once, on plain CPU tensors: one native call."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from .. import _core
from .._arrays import reduction
from ._outcome import SUCCEEDED

_NAMES = "float32", "float64", "float16", "bfloat16", "int64", "int32", "int16", "int8", "uint8"


def blocking_calls(team: _core.Team) -> _core.Blocking:
    return _core.Blocking(team, [(getattr(torch, name), reduction(name, "sum")[0]) for name in _NAMES], torch.strided)


class Finished(dist.Work):
    outputs: Sequence[torch.Tensor]

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def is_success(self) -> bool:
        return True

    def exception(self) -> None:
        return None

    def result(self) -> list[torch.Tensor]:
        return list(self.outputs)

    def synchronize(self) -> None:
        """A CPU has no streams."""

    def get_future(self) -> torch.futures.Future[Any]:
        future: torch.futures.Future[Any] = torch.futures.Future()
        future.set_result(self.result())
        return future

    def get_future_result(self) -> torch.futures.Future[Any]:
        return SUCCEEDED


def finished(outputs: Sequence[torch.Tensor]) -> Finished:
    work = Finished()
    work.outputs = outputs
    return work
