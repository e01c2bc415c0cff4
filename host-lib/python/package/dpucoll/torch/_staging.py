"""Contiguous stand-ins for tensors that are not, and for lists of tensors."""

from collections.abc import Sequence

import torch

from .._arrays import check_tensor
from ._memory import allocate


class Staging:
    """One call's stand-ins. A contiguous tensor stands for itself."""

    def __init__(self) -> None:
        self._copies: list[tuple[torch.Tensor, torch.Tensor]] = []

    def read(self, *tensors: torch.Tensor) -> torch.Tensor:
        return self._flatten(tensors, is_read=True, is_written=False)

    def written(self, *tensors: torch.Tensor) -> torch.Tensor:
        return self._flatten(tensors, is_read=False, is_written=True)

    def changed(self, *tensors: torch.Tensor) -> torch.Tensor:
        return self._flatten(tensors, is_read=True, is_written=True)

    def _flatten(self, tensors: Sequence[torch.Tensor], *, is_read: bool, is_written: bool) -> torch.Tensor:
        for tensor in tensors:
            check_tensor(tensor)
        first = tensors[0]
        if len(tensors) == 1 and first.is_contiguous() and not first.is_conj() and not first.is_neg():
            return first
        if any(tensor.dtype != first.dtype for tensor in tensors):
            raise TypeError("dpucoll: the tensors of one call must have one dtype")
        flat = allocate(sum(counts(tensors)), first.dtype)
        with torch.inference_mode():
            for tensor, part in zip(tensors, flat.split_with_sizes(counts(tensors)), strict=True):
                if is_read:
                    part.view(tensor.shape).copy_(tensor)
                if is_written:
                    # `data`, since a collective does not count as a change that autograd must refuse.
                    self._copies.append((tensor.data, part.view(tensor.shape)))
        return flat

    def deliver(self) -> None:
        while self._copies:
            tensor, part = self._copies.pop()
            with torch.inference_mode():
                tensor.copy_(part)


def counts(tensors: Sequence[torch.Tensor]) -> list[int]:
    return [tensor.numel() for tensor in tensors]
