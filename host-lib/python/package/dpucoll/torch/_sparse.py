"""The sum of sparse tensors: every rank gathers all ranks' entries, and adds them in rank order."""

import math
from collections.abc import Iterator, Sequence

import torch

from .._error import Error
from .._team import Team
from ._work import Step


def allreduce(team: Team, tensors: Sequence[torch.Tensor]) -> Iterator[Step]:
    """`team` is this call's alone, since later calls may be posted between its two rounds."""
    own = sum(tensors[1:], tensors[0]).detach().coalesce()
    indices, values = own.indices().T.contiguous(), own.values().contiguous()
    shape = torch.tensor([len(values), own.sparse_dim(), hash((*own.shape, values.element_size()))])
    shapes = torch.empty(team.size, len(shape), dtype=torch.int64)
    yield team.allgather(shape, shapes)._core.wait

    if not bool((shapes[:, 1:] == shape[1:]).all()):
        raise Error("dpucoll: the ranks' sparse tensors differ in shape or type", "mismatch")
    entries: list[int] = shapes[:, 0].tolist()
    gathered = [part.new_empty(sum(entries), *part.shape[1:]) for part in (indices, values)]
    requests = [
        team.allgather(part, every, counts=[count * math.prod(part.shape[1:]) for count in entries])
        for part, every in zip((indices, values), gathered, strict=True)
    ]
    yield from (request._core.wait for request in requests)

    total = torch.sparse_coo_tensor(gathered[0].T, gathered[1], own.shape, check_invariants=False).coalesce()
    with torch.inference_mode(tensors[0].is_inference()), torch.no_grad():
        for tensor in tensors:
            tensor.copy_(total)
