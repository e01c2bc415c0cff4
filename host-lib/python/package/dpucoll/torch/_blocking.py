"""The short way for a call that torch waits for at once, on plain CPU tensors: one native call."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from .._arrays import reduction

_NAMES = "float32", "float64", "float16", "bfloat16", "int64", "int32", "int16", "int8", "uint8"
_TYPES = {getattr(torch, name): reduction(name, "sum")[0] for name in _NAMES}


def plain_type(tensor: torch.Tensor) -> str | None:
    """The library's name for its type, if it can be used where it lies."""
    if tensor.is_cpu and tensor.layout is torch.strided and tensor.is_contiguous() and not tensor.is_neg():
        return _TYPES.get(tensor.dtype)
    return None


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
