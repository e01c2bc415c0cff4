from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from . import _core, _streams
from ._arrays import Array, elements, reduction
from ._error import Error, Unfinished

Counts = Sequence[int] | None


class Request:
    """An operation in flight. No rank needs it to be tested or waited for; leave its arrays alone until it is done."""

    def __init__(self, core: _core.Request) -> None:
        self._core = core

    def test(self) -> bool:
        """Whether it has finished. Raises its error, if it had one."""
        return self._core.wait(0)

    def wait(self, timeout: float | None = None) -> None:
        """Sleeps without the GIL. After a TimeoutError or Ctrl-C the operation goes on."""
        if not self._core.wait(timeout):
            raise Unfinished(timeout)


class Team:
    """Ranks that post the same collectives in the same order, each with MPI's meaning.

    No array is copied. Without `out` a collective is in place. `counts` gives each rank's number of
    elements, where they differ. `op` is sum, prod, min, max, avg, land, lor, lxor, band, bor or bxor.
    `wire` is exact, bf16 or fp8, in place of the team's. A collective on CUDA tensors takes its place in the
    current stream, and its request only reports the outcome.
    """

    def __init__(self, core: _core.Team, _patience: float | None = None, _is_awaited: bool = False) -> None:
        self._core = core
        # The torch backend's timeout, which does not run while the team makes progress, and whether its caller blocks.
        self._waiting = _patience, _patience is not None, _is_awaited

    @property
    def rank(self) -> int:
        return self._core.rank

    @property
    def size(self) -> int:
        return self._core.size

    def set_timeout(self, seconds: float | None) -> None:
        """A later operation that takes longer fails the team, and names the ranks that did not arrive."""
        self._core.set_timeout(seconds)

    def set_wire(self, wire: str) -> None:
        """Later sums and averages of float32 travel between nodes as exact, bf16 or fp8. All ranks call it."""
        self._core.set_wire(wire)

    def abort(self) -> None:
        """Fails the team on every rank."""
        self._core.abort()

    def split(self, colour: int | None, key: int = 0) -> Team | None:
        """A team for each colour, ordered by key and then by rank. Every rank calls it."""
        core = self._core.split(colour, key)
        return None if core is None else Team(core)

    def subset(self, ranks: Sequence[int]) -> Team:
        """A team of the listed ranks, which alone call it."""
        return Team(self._core.subset(ranks))

    def shrink(self) -> Shrunk:
        """After a loss, forms a team of the ranks that are left, each of which must call it."""
        core, ranks, completed = self._core.shrink()
        return Shrunk(Team(core), ranks, completed)

    def grow(self, newcomers: int) -> Grown:
        """Every rank calls it, and keeps its number in a team that has more. It does not wait for the newcomers."""
        core, team_id = self._core.grow(newcomers)
        return Grown(Team(core), team_id)

    def barrier(self, *, timeout: float | None = None) -> Request:
        limit = self._waiting if timeout is None else (timeout, False, False)
        return Request(self._core.post(("barrier", "u8", "sum", 0, 0, None), None, (0, 0, None), limit, None, None))

    def allreduce(self, data: Array, out: Array = None, *, op: str = "sum", wire: str | None = None) -> Request:
        return self._post("allreduce", data, out, op=op, wire=wire)

    def reduce(self, data: Array, out: Array = None, *, root: int, op: str = "sum", wire: str | None = None) -> Request:
        return self._post("reduce", data, out, root=root, op=op, wire=wire, writes=root == self.rank)

    def reduce_scatter(
        self, data: Array, out: Array = None, *, op: str = "sum", counts: Counts = None, wire: str | None = None
    ) -> Request:
        return self._post("reduce-scatter" + _v(counts), data, out, op=op, wire=wire, counts=(counts, counts))

    def scan(self, data: Array, out: Array = None, *, op: str = "sum") -> Request:
        return self._post("scan", data, out, op=op)

    def exscan(self, data: Array, out: Array = None, *, op: str = "sum") -> Request:
        """Rank 0's output is left as it is."""
        return self._post("exscan", data, out, op=op)

    def broadcast(self, data: Array, *, root: int) -> Request:
        return self._post("broadcast", data, None, root=root, writes=root != self.rank)

    def allgather(self, data: Array, out: Array = None, *, counts: Counts = None) -> Request:
        return self._post("allgather" + _v(counts), data, out, counts=(counts, counts))

    def gather(self, data: Array, out: Array = None, *, root: int, counts: Counts = None) -> Request:
        """If any rank passes `counts`, all do, though only the root's are read."""
        return self._post(
            "gather" + _v(counts), data, out, root=root, counts=(counts, counts), writes=root == self.rank
        )

    def scatter(self, data: Array, out: Array = None, *, root: int, counts: Counts = None) -> Request:
        """Only the root's `data` and `counts` are read. If any rank passes `counts`, all do."""
        return self._post("scatter" + _v(counts), data, out, root=root, counts=(counts, counts))

    def alltoall(self, data: Array, out: Array = None, *, counts: Counts = None, out_counts: Counts = None) -> Request:
        return self._post(
            "alltoall" + _v(counts), data, out, counts=(counts, counts if out_counts is None else out_counts)
        )

    def send(self, data: Array, *, to: int, tag: int = 0) -> Request:
        """It finishes only once the receive has been posted."""
        return self._post("send", data, None, root=to, tag=tag, writes=False)

    def receive(self, out: Array, *, source: int, tag: int = 0) -> Request:
        return self._post("receive", out, None, root=source, tag=tag)

    def _post(
        self,
        kind: str,
        data: Array,
        out: Array,
        *,
        op: str | None = None,
        wire: str | None = None,
        root: int = 0,
        tag: int = 0,
        counts: tuple[Counts, Counts] = (None, None),
        writes: bool = True,
    ) -> Request:
        is_apart = data is not None and out is not None
        output = elements(data if out is None else out, is_written=writes)
        source = elements(data, is_written=False) if is_apart else output
        if source.type_name != output.type_name:
            raise Error(f"dpucoll: the input is {source.type_name} and the output {output.type_name}")
        if source.gpu != output.gpu:
            raise Error("dpucoll: the input and the output are on different devices")
        dtype, parts, op = ("u8", output.width, "sum") if op is None else reduction(output.type_name, op)
        sides = [
            (side.address, side.length * parts, None if listed is None else [count * parts for count in listed])
            for side, listed in zip((source, output), counts, strict=True)
        ]
        call, owners = (kind, dtype, op, root, tag, wire), (source.owner, output.owner)
        stream = None if output.gpu is None else _streams.current(output.gpu)
        return Request(self._core.post(call, sides[0] if is_apart else None, sides[1], self._waiting, owners, stream))


@dataclass(frozen=True)
class Shrunk:
    """The survivors' team, their old ranks, and how many of the old team's collectives all of them completed."""

    team: Team
    ranks: list[int]
    completed: int


@dataclass(frozen=True)
class Grown:
    """The larger team, and the id with which each newcomer joins it, as one of its last ranks."""

    team: Team
    id: str


def _v(counts: Counts) -> str:
    return "" if counts is None else "v"
