"""torch.distributed's calls, as operations on a team."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from .._error import Error
from .._team import Request, Team
from ._staging import Staging, counts
from ._work import Work

Tensors = Sequence[torch.Tensor]

_OPS = {
    "SUM": "sum",
    "AVG": "avg",
    "PRODUCT": "prod",
    "MIN": "min",
    "MAX": "max",
    "BAND": "band",
    "BOR": "bor",
    "BXOR": "bxor",
}


def _op(opts: Any) -> str:
    reduce_op = dist.ReduceOp.SUM if opts is None else getattr(opts, "reduceOp", opts)
    name: str = getattr(reduce_op, "op", reduce_op).name
    if name not in _OPS:
        raise Error(f"dpucoll: ReduceOp.{name} is not supported; scale the tensor and use SUM or AVG")
    return _OPS[name]


def _split(tensor: torch.Tensor, rows: Sequence[int], ranks: int) -> list[int]:
    row = math.prod(tensor.shape[1:])
    return [count * row for count in rows] or [tensor.numel() // ranks] * ranks


class Collectives:
    team: Team

    def _work(self, staging: Staging, outputs: Tensors, *requests: Request) -> Work:
        return Work(self.team, requests, staging, outputs)

    def barrier(self, opts: Any = None) -> Work:
        seconds = opts.timeout.total_seconds() if opts else 0
        return self._work(Staging(), [], self.team.barrier(timeout=seconds if seconds > 0 else None))

    def monitored_barrier(self, timeout: Any = None, wait_all_ranks: bool = False) -> None:
        """Its error always names every rank that did not arrive. torch passes a time, or options that hold one."""
        timeout = getattr(timeout, "timeout", timeout)
        self.team.barrier(timeout=timeout.total_seconds() if timeout else None).wait()

    def allreduce(self, tensors: Tensors | torch.Tensor, opts: Any = None) -> Work:
        stage, tensors = Staging(), [tensors] if isinstance(tensors, torch.Tensor) else tensors
        return self._work(
            stage, tensors, *(self.team.allreduce(stage.changed(tensor), op=_op(opts)) for tensor in tensors)
        )

    allreduce_coalesced = allreduce_sparse = allreduce

    def reduce(self, tensors: Tensors, opts: Any) -> Work:
        stage = Staging()
        return self._work(stage, tensors, self.team.reduce(stage.changed(*tensors), root=opts.rootRank, op=_op(opts)))

    def broadcast(self, tensors: Tensors, opts: Any) -> Work:
        stage = Staging()
        data = stage.read(*tensors) if opts.rootRank == self.team.rank else stage.written(*tensors)
        return self._work(stage, tensors, self.team.broadcast(data, root=opts.rootRank))

    def allgather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None) -> Work:
        stage, pairs = Staging(), zip(outputs, inputs, strict=True)
        requests = [
            self.team.allgather(stage.read(own), stage.written(*every), counts=counts(every)) for every, own in pairs
        ]
        return self._work(stage, [tensor for every in outputs for tensor in every], *requests)

    def allgather_coalesced(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None) -> Work:
        return self.allgather(list(zip(*outputs, strict=True)), inputs)

    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        stage, pairs = Staging(), zip(outputs, inputs, strict=True)
        return self._work(
            stage, outputs, *(self.team.allgather(stage.read(own), stage.written(every)) for every, own in pairs)
        )

    def all_gather_single(self, output: torch.Tensor, own: torch.Tensor, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([output], [own])

    def reduce_scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any = None) -> Work:
        stage = Staging()
        requests = [
            self.team.reduce_scatter(stage.read(*every), stage.written(own), op=_op(opts), counts=counts(every))
            for own, every in zip(outputs, inputs, strict=True)
        ]
        return self._work(stage, outputs, *requests)

    def reduce_scatter_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        stage, pairs = Staging(), zip(outputs, inputs, strict=True)
        requests = [
            self.team.reduce_scatter(stage.read(every), stage.written(own), op=_op(opts)) for own, every in pairs
        ]
        return self._work(stage, outputs, *requests)

    def reduce_scatter_single(self, own: torch.Tensor, every: torch.Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([own], [every], opts)

    def gather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any) -> Work:
        stage, every = Staging(), outputs[0] if outputs else []
        out = stage.written(*every) if every else None
        return self._work(stage, every, self.team.gather(stage.read(*inputs), out, root=opts.rootRank))

    def gather_single(self, output: torch.Tensor, own: torch.Tensor, opts: Any) -> Work:
        return self.gather([[output]] * (opts.rootRank == self.team.rank), [own], opts)

    def scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any) -> Work:
        stage = Staging()
        data = stage.read(*inputs[0]) if inputs and inputs[0] else None
        return self._work(stage, outputs, self.team.scatter(data, stage.written(*outputs), root=opts.rootRank))

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        stage = Staging()
        request = self.team.alltoall(
            stage.read(*inputs), stage.written(*outputs), counts=counts(inputs), out_counts=counts(outputs)
        )
        return self._work(stage, outputs, request)

    def all_to_all_single(
        self,
        output: torch.Tensor,
        data: torch.Tensor,
        output_rows: Sequence[int],
        input_rows: Sequence[int],
        opts: Any = None,
    ) -> Work:
        # Always with counts, because one rank may list its splits while another leaves them even.
        stage, ranks = Staging(), self.team.size
        if (not input_rows and len(data) % ranks) or (not output_rows and len(output) % ranks):
            raise Error(f"dpucoll: without split sizes, dimension 0 must divide by {ranks}")
        sent, received = _split(data, input_rows, ranks), _split(output, output_rows, ranks)
        return self._work(
            stage,
            [output],
            self.team.alltoall(stage.read(data), stage.written(output), counts=sent, out_counts=received),
        )

    def send(self, tensors: Tensors, to: int, tag: int) -> Work:
        stage = Staging()
        return _unordered(self._work(stage, tensors, self.team.send(stage.read(*tensors), to=to, tag=tag)))

    def recv(self, tensors: Tensors, source: int, tag: int) -> Work:
        stage = Staging()
        return _unordered(
            self._work(stage, tensors, self.team.receive(stage.written(*tensors), source=source, tag=tag))
        )

    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        raise Error("dpucoll: a receive must name its source")

    # Their names in earlier releases of torch.
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single


def _unordered(work: Work) -> Work:
    work.lane = object()
    return work
