"""torch.distributed's calls, as operations on a team."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any, cast

import torch
import torch.distributed as dist

from .. import _core
from .._error import Error
from .._team import Request, Team
from . import _sparse
from ._backlog import QueueingTeam
from ._blocking import blocking_calls, finished
from ._futures import Completer, Sweeper
from ._staging import Staging, counts
from ._transfers import Transfer, Transfers
from ._work import Line, Step, Work

Tensors = Sequence[torch.Tensor]

_NO_TIME = timedelta(0)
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
_OPS_BY_VALUE = {int(getattr(dist.ReduceOp, name)): ours for name, ours in _OPS.items()}
_ON_HOST: dict[str, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    "sum": torch.add,
    "avg": torch.add,
    "prod": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
    "band": torch.bitwise_and,
    "bor": torch.bitwise_or,
    "bxor": torch.bitwise_xor,
}


# Before 2.16 a program calls these methods directly, so they also take what torch's overloads do: one
# tensor for a list, and an op or a root for the options.
def _listed(tensors: Tensors | torch.Tensor) -> Tensors:
    return [tensors] if isinstance(tensors, torch.Tensor) else tensors


def _root(opts: Any) -> int:
    return int(getattr(opts, "rootRank", opts or 0))


def _op(opts: Any) -> str:
    reduce_op = dist.ReduceOp.SUM if opts is None else getattr(opts, "reduceOp", opts)
    op: Any = getattr(reduce_op, "op", reduce_op)
    if name := _OPS_BY_VALUE.get(int(op)):
        return name
    raise Error(f"dpucoll: ReduceOp.{op.name} is not supported; scale the tensor and use SUM or AVG")


def _timeout(opts: Any) -> float | None:
    timeout = getattr(opts, "timeout", opts)
    return timeout.total_seconds() if isinstance(timeout, timedelta) and timeout > _NO_TIME else None


def _is_async(opts: Any) -> bool:
    return bool(getattr(opts, "asyncOp", True))


def _split(tensor: torch.Tensor, rows: Sequence[int], ranks: int) -> list[int]:
    row = math.prod(tensor.shape[1:])
    return [count * row for count in rows] or [tensor.numel() // ranks] * ranks


class Collectives:
    title: str
    timeout: timedelta
    calls = 0

    def _start(self, team: Team) -> None:
        self._core, self._blocking = QueueingTeam(team._core), blocking_calls(team._core)
        self.team = Team(cast(_core.Team, self._core))
        self.line = Line()
        self._transfers = Transfers(self.team, self._core, self._blocking)
        self._sparse_calls = 0

    def _timed(self, opts: Any) -> Team:
        return Team(self.team._core, _timeout(opts) or _timeout(self.timeout), not _is_async(opts))

    def _at_once(
        self,
        call: tuple[str, str, int],
        inputs: Tensors,
        outputs: Tensors,
        opts: Any,
        splits: Sequence[Sequence[int]] | None = None,
    ) -> dist.Work | None:
        """`call` is the collective, the op and the root. `None` if it must take the long way."""
        if getattr(opts, "asyncOp", True) or self._core.collectives.queued:
            return None
        timeout = opts.timeout if opts.timeout > _NO_TIME else self.timeout
        if not self._blocking.run(call, inputs, outputs, timeout.total_seconds() or None, splits):
            return None
        self.calls += 1
        self.line.release_finished()
        return finished(outputs)

    def _work(self, opts: Any, stage: Staging, outputs: Tensors, *requests: Request) -> Work:
        steps = stage.after([request._core.wait for request in requests])
        is_unattended = not stage.is_on_gpu and _is_async(opts)
        work = self._begin(steps, outputs, needs_host=is_unattended and stage.has_copies)
        # A small result is fetched when somebody looks.
        if is_unattended and (stage.has_small_result or any(request._core.is_in_engine for request in requests)):
            Sweeper.watch(work, is_urgent=True)
        return work

    def _begin(self, steps: Iterator[Step], outputs: Tensors, *, needs_host: bool) -> Work:
        self.calls += 1
        self.line.release_finished()
        work = Work(self.team, steps, outputs, self.line)
        if needs_host:
            Completer.submit(work)
        return work

    def barrier(self, opts: Any = None, *, timeout: timedelta | None = None) -> dist.Work:
        """It finishes after every earlier collective, so their outputs are then filled."""
        if self.line.is_empty() and (work := self._at_once(("barrier", "sum", 0), (), (), opts)):
            return work
        earlier, request = self.line.earlier(), self._timed(timeout or opts).barrier()
        return self._begin((step for steps in (earlier, [request._core.wait]) for step in steps), [], needs_host=False)

    def monitored_barrier(self, timeout: Any = None, wait_all_ranks: bool = False) -> None:
        """Only rank 0 keeps the time. Every rank's error names all that did not arrive."""
        if getattr(timeout, "timeout", timeout) == _NO_TIME:
            # Here, and nowhere else in torch, that does not mean for ever.
            timeout = timedelta(microseconds=1)
        self.barrier(timeout if self.team.rank == 0 else None).wait()

    def allreduce(self, tensors: Tensors | torch.Tensor, opts: Any = None, *, op: Any = None) -> dist.Work:
        tensors, op = _listed(tensors), _op(op or opts)
        if len(tensors) == 1 and (work := self._at_once(("allreduce", op, 0), (), tensors, opts)):
            return work
        stage = Staging()
        if tensors[0].is_sparse:
            if op != "sum":
                raise Error("dpucoll: sparse tensors can be reduced only with ReduceOp.SUM")
            self._sparse_calls += 1
            own = Team(self.team._core.channel(self._sparse_calls), _timeout(opts) or _timeout(self.timeout))
            return self._begin(_sparse.allreduce(own, tensors), tensors, needs_host=True)
        if len(tensors) == 1:
            return self._work(opts, stage, tensors, self._timed(opts).allreduce(stage.changed(*tensors), op=op))
        # Each of a rank's tensors counts as one more input, and gets the result.
        total = functools.reduce(_ON_HOST[op], [tensor.detach() for tensor in tensors]).contiguous()
        stage.copy_later(total, tensors)
        return self._work(opts, stage, tensors, self._timed(opts).allreduce(total, op=op))

    allreduce_sparse = allreduce

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> Work:
        stage, team = Staging(), self._timed(opts)
        parts = [stage.changed(tensor) for tensor in tensors]
        return self._work(opts, stage, tensors, *(team.allreduce(part, op=_op(opts)) for part in parts))

    def reduce(self, tensors: Tensors | torch.Tensor, opts: Any = None, op: Any = None) -> dist.Work:
        tensors, op = _listed(tensors), _op(op or (None if isinstance(opts, int) else opts))
        if len(tensors) == 1 and (work := self._at_once(("reduce", op, _root(opts)), (), tensors, opts)):
            return work
        stage = Staging()
        request = self._timed(opts).reduce(stage.changed(*tensors), root=_root(opts), op=op)
        return self._work(opts, stage, tensors, request)

    def broadcast(self, tensors: Tensors | torch.Tensor, opts: Any = None, *, root: int | None = None) -> dist.Work:
        tensors, root = _listed(tensors), _root(opts) if root is None else root
        if len(tensors) == 1 and (work := self._at_once(("broadcast", "sum", root), (), tensors, opts)):
            return work
        stage, own = Staging(), tensors[getattr(opts, "rootTensor", 0)]
        data = stage.read(own) if root == self.team.rank else stage.written(own)
        stage.copy_later(data.view(own.shape), [tensor for tensor in tensors if tensor is not own])
        return self._work(opts, stage, tensors, self._timed(opts).broadcast(data, root=root))

    def allgather(self, outputs: Any, inputs: Tensors | torch.Tensor, opts: Any = None) -> dist.Work:
        """Each list of outputs gets every rank's inputs."""
        outputs, inputs = [outputs] if torch.is_tensor(inputs) else outputs, _listed(inputs)
        is_simple = len(outputs) == len(inputs) == 1
        if is_simple and (work := self._at_once(("allgatherv", "sum", 0), inputs, outputs[0], opts)):
            return work
        stage, team = Staging(), self._timed(opts)
        own, each = stage.read(*inputs), len(inputs)
        requests = [
            team.allgather(
                own,
                stage.written(*every),
                counts=[sum(counts(every[start : start + each])) for start in range(0, len(every), each)],
            )
            for every in outputs
        ]
        return self._work(opts, stage, [tensor for every in outputs for tensor in every], *requests)

    def allgather_coalesced(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None) -> Work:
        stage, team, pairs = Staging(), self._timed(opts), zip(zip(*outputs, strict=True), inputs, strict=True)
        requests = [
            team.allgather(stage.read(own), stage.written(*every), counts=counts(every)) for every, own in pairs
        ]
        return self._work(opts, stage, [tensor for every in outputs for tensor in every], *requests)

    def _gather_each(self, outputs: Tensors, inputs: Tensors, opts: Any) -> dist.Work:
        if len(outputs) == len(inputs) == 1 and (work := self._at_once(("allgather", "sum", 0), inputs, outputs, opts)):
            return work
        stage, team, pairs = Staging(), self._timed(opts), zip(outputs, inputs, strict=True)
        requests = [team.allgather(*stage.apart(own, every, team.rank)) for every, own in pairs]
        return self._work(opts, stage, outputs, *requests)

    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> dist.Work:
        return self._gather_each(outputs, inputs, opts)

    def all_gather_single(self, output: torch.Tensor, own: torch.Tensor, opts: Any = None) -> dist.Work:
        return self._gather_each([output], [own], opts)

    def reduce_scatter(self, outputs: Tensors | torch.Tensor, inputs: Any, opts: Any = None) -> dist.Work:
        inputs, outputs, op = [inputs] if torch.is_tensor(outputs) else inputs, _listed(outputs), _op(opts)
        is_simple = len(outputs) == len(inputs) == 1
        if is_simple and (work := self._at_once(("reduce-scatterv", op, 0), inputs[0], outputs, opts)):
            return work
        stage, team = Staging(), self._timed(opts)
        requests = [
            team.reduce_scatter(stage.read(*every), stage.written(own), op=op, counts=counts(every))
            for own, every in zip(outputs, inputs, strict=True)
        ]
        return self._work(opts, stage, outputs, *requests)

    def _reduce_scatter_each(self, outputs: Tensors, inputs: Tensors, opts: Any) -> dist.Work:
        op = _op(opts)
        if len(outputs) == len(inputs) == 1 and (
            work := self._at_once(("reduce-scatter", op, 0), inputs, outputs, opts)
        ):
            return work
        stage, team, pairs = Staging(), self._timed(opts), zip(outputs, inputs, strict=True)
        requests = [team.reduce_scatter(*stage.apart(every, own, team.rank), op=op) for own, every in pairs]
        return self._work(opts, stage, outputs, *requests)

    def reduce_scatter_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> dist.Work:
        return self._reduce_scatter_each(outputs, inputs, opts)

    def reduce_scatter_single(self, own: torch.Tensor, every: torch.Tensor, opts: Any = None) -> dist.Work:
        return self._reduce_scatter_each([own], [every], opts)

    def _gather(self, every: Tensors, own: Tensors, opts: Any) -> dist.Work:
        is_simple = len(own) == 1 and bool(every) == (_root(opts) == self.team.rank)
        if is_simple and (work := self._at_once(("gather", "sum", _root(opts)), own, every, opts)):
            return work
        stage = Staging()
        out = stage.written(*every) if every else None
        return self._work(opts, stage, every, self._timed(opts).gather(stage.read(*own), out, root=_root(opts)))

    def gather(self, outputs: Any, inputs: Tensors | torch.Tensor, opts: Any = None) -> dist.Work:
        return self._gather(outputs if torch.is_tensor(inputs) or not outputs else outputs[0], _listed(inputs), opts)

    def gather_single(self, output: torch.Tensor, own: torch.Tensor, opts: Any) -> dist.Work:
        return self._gather([output] * (_root(opts) == self.team.rank), [own], opts)

    def scatter(self, outputs: Tensors | torch.Tensor, inputs: Any, opts: Any = None) -> dist.Work:
        every, outputs = inputs if torch.is_tensor(outputs) or not inputs else inputs[0], _listed(outputs)
        is_simple = len(outputs) == 1 and bool(every) == (_root(opts) == self.team.rank)
        if is_simple and (work := self._at_once(("scatter", "sum", _root(opts)), every, outputs, opts)):
            return work
        stage = Staging()
        data = stage.read(*every) if every else None
        request = self._timed(opts).scatter(data, stage.written(*outputs), root=_root(opts))
        return self._work(opts, stage, outputs, request)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> dist.Work:
        if work := self._at_once(("alltoallv", "sum", 0), inputs, outputs, opts):
            return work
        stage = Staging()
        request = self._timed(opts).alltoall(
            stage.read(*inputs), stage.written(*outputs), counts=counts(inputs), out_counts=counts(outputs)
        )
        return self._work(opts, stage, outputs, request)

    def all_to_all_single(
        self,
        output: torch.Tensor,
        data: torch.Tensor,
        output_rows: Sequence[int],
        input_rows: Sequence[int],
        opts: Any = None,
    ) -> dist.Work:
        # Always with counts, because one rank may list its splits while another leaves them even.
        ranks = self.team.size
        if (not input_rows and len(data) % ranks) or (not output_rows and len(output) % ranks):
            raise Error(f"dpucoll: without split sizes, dimension 0 must divide by {ranks}")
        sent, received = _split(data, input_rows, ranks), _split(output, output_rows, ranks)
        if work := self._at_once(("alltoallv", "sum", 0), [data], [output], opts, (sent, received)):
            return work
        stage = Staging()
        request = self._timed(opts).alltoall(*stage.apart(data, output), counts=sent, out_counts=received)
        return self._work(opts, stage, [output], request)

    def send(self, tensors: Tensors, to: int, tag: int) -> Work:
        return self._counted(self._transfers.send(tensors, to, tag))

    def recv(self, tensors: Tensors, source: int, tag: int) -> Work:
        return self._counted(self._transfers.receive(tensors, source, tag))

    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        return self._counted(self._transfers.receive_from_any(tensors, tag))

    def _counted(self, transfer: Transfer) -> Transfer:
        self.calls += 1
        transfer.default_timeout = self.timeout
        return transfer

    # Their names in earlier releases of torch.
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single
