"""Contiguous stand-ins for tensors that are not, and for lists of tensors."""

from collections.abc import Iterable, Iterator, Sequence

import torch

from .._arrays import check_tensor
from .._error import Error
from ._memory import STAGING
from ._work import Step

# A result this small comes back in the operation's completion, from which the host copies it.
_INLINE_BYTES = 64


class _MixedTypes(Error, TypeError):
    """Gloo raises a RuntimeError for it."""


class Staging:
    """One call's stand-ins. A contiguous tensor stands for itself."""

    def __init__(self) -> None:
        self._copies: list[tuple[torch.Tensor, torch.Tensor]] = []
        self.has_small_result = False
        self.is_on_gpu = False

    @property
    def has_copies(self) -> bool:
        return bool(self._copies)

    def read(self, *tensors: torch.Tensor) -> torch.Tensor:
        return self._flatten(tensors, is_read=True, is_written=False)

    def written(self, *tensors: torch.Tensor) -> torch.Tensor:
        return self._flatten(tensors, is_read=False, is_written=True)

    def changed(self, *tensors: torch.Tensor) -> torch.Tensor:
        return self._flatten(tensors, is_read=True, is_written=True)

    def apart(
        self, data: torch.Tensor, out: torch.Tensor, rank: int | None = None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """An input and an output that do not overlap, unless the smaller is that rank's block of the larger."""
        data, out = self.read(data), self.written(out)
        part, whole = (data, out) if data.nbytes < out.nbytes else (out, data)
        is_in_place = rank is not None and part.data_ptr() == whole.data_ptr() + rank * part.nbytes
        return data.detach().clone() if overlap(data, out) and not is_in_place else data, out

    def _flatten(self, tensors: Sequence[torch.Tensor], *, is_read: bool, is_written: bool) -> torch.Tensor:
        for tensor in tensors:
            check_tensor(tensor)
        first = tensors[0]
        self.is_on_gpu = first.is_cuda
        if len(tensors) == 1 and first.is_contiguous() and not first.is_conj() and not first.is_neg():
            self.has_small_result |= is_written and first.nbytes <= _INLINE_BYTES
            return first
        if any(tensor.dtype != first.dtype for tensor in tensors):
            raise _MixedTypes("dpucoll: the tensors of one call must have one dtype")
        total = sum(counts(tensors))
        flat = first.new_empty(total) if first.is_cuda else STAGING.allocate(total, first.dtype)
        with torch.inference_mode():
            for tensor, part in zip(tensors, flat.split_with_sizes(counts(tensors)), strict=True):
                if is_read:
                    part.view(tensor.shape).copy_(tensor)
                if is_written:
                    self.copy_later(part.view(tensor.shape), [tensor])
        return flat

    def copy_later(self, source: torch.Tensor, targets: Sequence[torch.Tensor]) -> None:
        # `data`, since a collective does not count as a change that autograd must refuse.
        self._copies += [(target.data, source) for target in targets]
        self.is_on_gpu = source.is_cuda

    def after(self, steps: Iterable[Step]) -> Iterator[Step]:
        """The steps, and then the copies to the program's tensors. On a GPU, the stream keeps that order."""
        if self.is_on_gpu:
            self._copy()
        yield from steps
        self._copy()

    def _copy(self) -> None:
        with torch.inference_mode():
            for tensor, part in self._copies:
                tensor.copy_(part)
        self._copies.clear()


def overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Of contiguous tensors."""
    return -second.nbytes < second.data_ptr() - first.data_ptr() < first.nbytes


def counts(tensors: Sequence[torch.Tensor]) -> list[int]:
    return [tensor.numel() for tensor in tensors]


def tensors_in(argument: object) -> Iterator[torch.Tensor]:
    if isinstance(argument, torch.Tensor):
        yield argument
    elif isinstance(argument, list | tuple):
        for item in argument:
            yield from tensors_in(item)
