"""The two ways of being a backend: as a Backend where Python may subclass that, else as a ProcessGroup."""

import os
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Backend, Store

from .._team import Team
from ._collectives import Collectives
from ._memory import allocate, session


class _Member(Collectives):
    def getBackendName(self) -> str:
        return "dpucoll"

    def supports_tensor_alloc(self, device: Any) -> bool:
        return True

    def allocate_tensor(self, size: int, *, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        return allocate(size, dtype)

    def set_timeout(self, timeout: timedelta) -> None:
        self.team.set_timeout(timeout.total_seconds())

    def abort(self) -> None:
        self.team.abort()

    def shutdown(self) -> None:
        """The rank leaves the team when the group is collected."""


class _Backend(_Member, Backend):
    def __init__(self, team: Team) -> None:
        Backend.__init__(self, team.rank, team.size)
        self.team = team


class _Group(_Member, dist.ProcessGroup):  # type: ignore[misc]
    def __init__(self, team: Team) -> None:
        dist.ProcessGroup.__init__(self, team.rank, team.size)  # type: ignore[call-arg]
        self.team = team
        self._name = self._description = ""

    def _get_backend(self, device: torch.device) -> Any:
        return self

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description


def create(store: Store, rank: int, size: int, timeout: timedelta) -> Any:
    # DDP asks its backend for its buckets only when this is 0.
    os.environ.setdefault("DDP_DISABLE_COMM_MEM", "0")
    # A store outlives its groups and its processes, so each team has a key of its own.
    key = f"dpucoll/team/{store.add(f'dpucoll/joins/{rank}', 1)}"
    if rank == 0:
        store.set(key, session().new_team_id())
    team = session().join(store.get(key).decode(), rank, size, name=os.environ.get("DPUCOLL_JOB_NAME", "torch"))
    team.set_timeout(timeout.total_seconds())
    # pybind11 documents a class's constructors, and where there is none says nothing of `self`.
    return _Backend(team) if "self:" in (Backend.__init__.__doc__ or "") else _Group(team)
