"""Sends and receives. As in Gloo, their time runs only while the program waits for them."""

import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta

import torch

from .. import _core
from .._error import Error, Unfinished
from .._team import Team
from ._backlog import QueueingTeam
from ._futures import Completer
from ._staging import Staging
from ._work import Line, Step, Work


class Transfer(Work):
    # The other rank, once that is known.
    found: list[int]
    default_timeout: timedelta

    def wait(self, timeout: timedelta | None = None) -> bool:
        try:
            return super().wait(timeout or self.default_timeout)
        except Unfinished:
            if timeout:
                raise
        # The other ranks hear of it, and the agent lets go of the tensor.
        self.abort_team()
        peer = f"rank {self.found[0]}" if self.found else "any rank"
        message = f"dpucoll: timed out after {self.default_timeout.total_seconds():g} s waiting for {peer}"
        raise Error(f"{message} to match a send or receive", "timed_out", *self.found)

    def source_rank(self) -> int:
        return self.found[0] if self.found else -1

    _source_rank = source_rank


class Transfers:
    def __init__(self, team: Team, queue: QueueingTeam, direct: _core.Blocking) -> None:
        self._team, self._windows, self._direct = team, queue.transfers, direct
        self._posting = threading.Lock()
        self._receives = 0
        # By source, the number of the latest.
        self._last_receive: dict[int, int] = {}
        # By tag, so that those from any source fill in the order in which they were posted.
        self._open_receives: weakref.WeakValueDictionary[int, Line] = weakref.WeakValueDictionary()

    def send(self, tensors: Sequence[torch.Tensor], to: int, tag: int) -> Transfer:
        step = self._post_directly("send", tensors, to, _checked(tag))
        step = step or self._team.send(Staging().read(*tensors), to=to, tag=tag)._core.wait
        return self._transfer(iter([step]), tensors, to)

    def _post_directly(self, kind: str, tensors: Sequence[torch.Tensor], peer: int, tag: int) -> Step | None:
        """`None` if the tensors must be staged."""
        transfer = self._direct.transfer(kind, tensors, peer, tag)
        return self._windows[kind].post(transfer.post).wait if transfer else None

    def receive(self, tensors: Sequence[torch.Tensor], source: int, tag: int) -> Transfer:
        with self._posting:
            if step := self._post_directly("receive", tensors, source, _checked(tag)):
                self._count_receive(source)
                return self._transfer(iter([step]), tensors, source)
            stage = Staging()
            step = self._post_receive(stage.written(*tensors), source, tag)
        return self._transfer(stage.after([step]), tensors, source)

    def receive_from_any(self, tensors: Sequence[torch.Tensor], tag: int) -> Transfer:
        """The agent says who is sending, and a thread then posts that receive."""
        stage, line = Staging(), self._open_receives.setdefault(_checked(tag), Line())
        found: list[int] = []
        steps = self._match(stage.written(*tensors), tag, line.earlier(), found.append)
        transfer = Transfer(self._team, stage.after(steps), tensors, line)
        transfer.found = found
        Completer.submit(transfer)
        return transfer

    def _match(
        self, out: torch.Tensor, tag: int, earlier: Iterator[Step], note: Callable[[int], None]
    ) -> Iterator[Step]:
        yield from earlier
        step = None
        while step is None:
            with self._posting:
                receives, probe = self._receives, self._team._core.probe(tag)
            yield probe.wait
            with self._posting:
                # Otherwise a receive that names that sender may have taken the message since.
                if self._last_receive.get(probe.sender, 0) <= receives:
                    step = self._post_receive(out, probe.sender, tag)
        note(probe.sender)
        yield step

    def _post_receive(self, out: torch.Tensor, source: int, tag: int) -> Step:
        request = self._team.receive(out, source=source, tag=tag)
        self._count_receive(source)
        return request._core.wait

    def _count_receive(self, source: int) -> None:
        self._last_receive[source] = self._receives = self._receives + 1

    def _transfer(self, steps: Iterator[Step], tensors: Sequence[torch.Tensor], peer: int) -> Transfer:
        transfer = Transfer(self._team, steps, tensors, None)
        transfer.found = [peer]
        return transfer


def _checked(tag: int) -> int:
    if tag < 0:
        raise Error(f"dpucoll: a tag must not be negative, and this is {tag}")
    return tag
