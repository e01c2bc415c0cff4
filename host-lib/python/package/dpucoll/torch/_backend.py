"""The two ways of being a backend: as a Backend where Python may subclass that, else as a ProcessGroup."""

import atexit
import os
import sys
import weakref
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Backend, Store

from .._arrays import USES_CUDA
from .._team import Team
from ._collectives import Collectives
from ._meeting import meet
from ._memory import allocate
from ._work import Line

# pybind11 documents a class's constructors, and where there is none says nothing of `self`.
IS_BACKEND = "self:" in (Backend.__init__.__doc__ or "")

_lines: weakref.WeakSet[Line] = weakref.WeakSet()


class _Member(Collectives):
    def getBackendName(self) -> str:
        return "dpucoll"

    def _get_sequence_number_for_group(self) -> int:
        return self.calls

    def _set_sequence_number_for_group(self) -> None:
        """As in Gloo, it starts at 0."""

    def _enable_collectives_timing(self) -> None:
        """As in Gloo, there is nothing to turn on."""

    @property
    def options(self) -> Any:
        return Backend.Options("dpucoll", self.timeout)

    def supports_tensor_alloc(self, device: Any) -> bool:
        return not USES_CUDA

    def allocate_tensor(self, size: int, *, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        return allocate(size, dtype)

    def set_timeout(self, timeout: timedelta) -> None:
        self.timeout = timeout

    _set_default_timeout = set_timeout

    def abort(self) -> None:
        self.team.abort()

    def shutdown(self) -> None:
        """The rank leaves the team when the group is collected."""
        self.line.finish()


class _Backend(_Member, Backend):
    def __init__(self, team: Team) -> None:
        Backend.__init__(self, team.rank, team.size)


class _Group(_Member, dist.ProcessGroup):  # type: ignore[misc]
    def __init__(self, team: Team) -> None:
        dist.ProcessGroup.__init__(self, team.rank, team.size)  # type: ignore[call-arg]
        self._name = self._description = ""

    def _get_backend(self, device: torch.device) -> Any:
        return self

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device(kind) for kind in ["cpu", "cuda"][: 1 + USES_CUDA]]

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description


def create(store: Store, rank: int, size: int, timeout: timedelta) -> Any:
    team = meet(store, rank, size, timeout)
    team.set_wire(os.environ.get("DPUCOLL_WIRE", "").strip() or "exact")
    member = _Backend(team) if IS_BACKEND else _Group(team)
    member._start(team, timeout)
    _lines.add(member.line)
    return member


os.register_at_fork(after_in_child=_lines.clear)


@atexit.register
def _finish_lines() -> None:
    has_crashed = hasattr(sys, "last_value")
    for line in [] if has_crashed else list(_lines):
        line.finish()
