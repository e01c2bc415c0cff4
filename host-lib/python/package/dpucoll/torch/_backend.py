"""The two ways of being a backend: as a Backend where Python may subclass that, else as a ProcessGroup."""

import atexit
import os
import sys
import weakref
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Backend, Store

from .._arrays import USES_CUDA
from .._error import Error
from . import _meeting
from ._blocking import finished
from ._collectives import Collectives
from ._memory import allocate
from ._work import Line

# pybind11 documents a class's constructors, and where there is none says nothing of `self`.
IS_BACKEND = "self:" in (Backend.__init__.__doc__ or "")
DEVICES = ["cpu", "cuda"][: 1 + USES_CUDA]

_CUSTOM = dist.ProcessGroup.BackendType.CUSTOM
_lines: weakref.WeakSet[Line] = weakref.WeakSet()


def _team_name(description: str, group_name: str) -> str:
    return f"group {group_name}" if description in ("", "undefined") else description


class _Member(Collectives):
    supports_splitting = supports_shrinking = supports_reconfigure = True

    def _set_up(self, store: Store, title: str, name: str, timeout: timedelta) -> None:
        """`title` is the backend's name, under which torch's flight recorder and profiler file its calls."""
        self.store, self.title, self.team_name, self.timeout = store, title, name, timeout
        self._handle = ""
        self._uuids: set[int] = set()
        self._parts = 0

    def _enter(self, membership: _meeting.Membership) -> Any:
        membership.team.set_wire(os.environ.get("DPUCOLL_WIRE", "").strip() or "exact")
        self._membership, self._place = membership, (membership.team.rank, membership.team.size)
        self._start(membership.team)
        _lines.add(self.line)
        return self

    def __getattr__(self, name: str) -> Any:
        if name in ("team", "line", "_core", "_transfers", "_membership"):
            raise Error("dpucoll: the group has no ranks until it is reconfigured")
        raise AttributeError(name)

    def rank(self) -> int:
        return self._place[0]

    def size(self) -> int:
        return self._place[1]

    def getBackendName(self) -> str:
        return self.title

    def _get_sequence_number_for_group(self) -> int:
        return self.calls

    def _set_sequence_number_for_group(self) -> None:
        """As in Gloo, it starts at 0."""

    def _enable_collectives_timing(self) -> None:
        """As in Gloo, there is nothing to turn on."""

    @property
    def options(self) -> Any:
        return Backend.Options(self.title, self.timeout)

    def supports_tensor_alloc(self, device: Any) -> bool:
        return not USES_CUDA

    def allocate_tensor(self, size: int, *, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        return allocate(size, dtype)

    def set_timeout(self, timeout: timedelta) -> None:
        self.timeout = timeout

    _set_default_timeout = set_timeout

    def abort(self) -> None:
        if "team" in vars(self):
            self.team.abort()

    def shutdown(self) -> None:
        """The rank leaves the team when the group is collected."""
        if "line" in vars(self):
            self.line.finish()

    def get_reconfigure_handle(self) -> str:
        self._handle = self._handle or _meeting.new_handle()
        return self._handle

    def reconfigure(self, opts: Any) -> dist.Work:
        """Calls that have not finished fail, as do those in which other ranks wait for this one."""
        if opts.uuid in self._uuids:
            raise Error(f"dpucoll: the group has been reconfigured with uuid {opts.uuid} already")
        self._uuids.add(opts.uuid)
        if "line" in vars(self):
            self._leave()
        handles = sorted(opts.handles) if isinstance(opts.handles, set) else opts.handles
        timeout = opts.timeout or self.timeout
        self._enter(_meeting.from_handles(self.store, opts.uuid, handles, self._handle, self.team_name, timeout))
        return finished([])

    def _leave(self) -> None:
        self.line.release_finished()
        if not self.line.is_empty():
            self.team.abort()
        for name in "team", "line", "_core", "_transfers", "_membership", "_blocking":
            vars(self).pop(name)

    def _part(self, purpose: str, ranks: Sequence[int], name: str, timeout: timedelta) -> Any:
        self._parts += 1
        if self.rank() not in ranks:
            return None
        part: _Member = (_Backend if isinstance(self, Backend) else Group)(ranks.index(self.rank()), len(ranks))
        part._set_up(self.store, self.title, name, timeout)
        return part._enter(self._membership.part(purpose, ranks, name, timeout))

    def split(self, store: Store, ranks: list[int], opts: Any) -> Any:
        name = _team_name(opts.group_desc, opts.group_name)
        return self._part(f"split {opts.group_name} {self._parts}", ranks, name, opts._timeout)

    def shrink(self, excluded: list[int], flags: int = 0, opts: Any = None) -> Any:
        """The excluded ranks need not call it, or be alive."""
        ranks = sorted(set(range(self.size())) - set(excluded))
        return self._part("shrink", ranks, self.team_name, opts._timeout if opts else self.timeout)


class _Backend(_Member, Backend):
    def __init__(self, rank: int, size: int) -> None:
        Backend.__init__(self, rank, size)
        self._place = rank, size


class Group(_Member, dist.ProcessGroup):  # type: ignore[misc]
    def __init__(self, rank: int, size: int) -> None:
        dist.ProcessGroup.__init__(self, rank, size)  # type: ignore[call-arg]
        self._place, self._name, self._description = (rank, size), "", ""

    def _get_backend(self, device: torch.device) -> Any:
        return self

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device(kind) for kind in DEVICES]

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description, self.team_name = description, _team_name(description, self._name)
        self.team._core.rename(self.team_name)


class _Reconfigurable(dist.ProcessGroup):
    """A backend cannot tell torch that its rank or size has changed, so its group asks it each time."""

    def __init__(self, store: Store, backend: _Backend) -> None:
        super().__init__(store, backend.rank(), backend.size())
        self.backend = backend
        _serve(self, backend)

    def rank(self) -> int:
        return self.backend.rank()

    def size(self) -> int:
        return self.backend.size()


def _serve(group: dist.ProcessGroup, backend: _Backend) -> None:
    # torch's C++ takes the default backend of a group that calls itself Gloo for Gloo's own class.
    for device in DEVICES:
        group._register_backend(torch.device(device), _CUSTOM, backend)
    group._set_default_backend(_CUSTOM)


def new_group(
    store: Store, rank: int, size: int, timeout: timedelta = timedelta(minutes=30), *, name: str = "torch"
) -> dist.ProcessGroup:
    """A process group that torch.distributed does not know of, as ProcessGroupGloo(store, rank, size) makes."""
    member: _Member = _Backend(rank, size) if IS_BACKEND else Group(rank, size)
    member._set_up(store, "dpucoll", name, timeout)
    member._enter(_meeting.meet(store, rank, size, name, timeout))
    if not isinstance(member, _Backend):
        return member  # type: ignore[return-value]
    group = dist.ProcessGroup(store, rank, size)
    _serve(group, member)
    return group


def create(options: Any, title: str) -> Any:
    """For `register_backend`."""
    rank, size, store, timeout = options.group_rank, options.group_size, options.store, options.timeout
    name = _team_name(getattr(options, "group_desc", ""), options.group_id)
    member: _Member = _Backend(rank, size) if IS_BACKEND else Group(rank, size)
    member._set_up(store, title, name, timeout)
    if isinstance(member, _Backend) and options.enable_reconfigure:
        return _Reconfigurable(store, member)
    return member._enter(_meeting.meet(store, rank, size, name, timeout))


def keep_shrunk_groups() -> None:
    """`shrink_group` files any CPU backend as Gloo's own class, and takes none that is a group."""
    make = getattr(dist.distributed_c10d, "_create_shrunk_process_group", None)

    def make_ours(backend: Any, ranks: list[int], metadata: Any, is_default: bool) -> Any:
        if isinstance(backend, Group):
            backend.setGroupName(metadata["new_group_name"])
            return backend
        group = make(backend, ranks, metadata, is_default)  # type: ignore[misc]
        if isinstance(backend, _Backend):
            _serve(group, backend)
        return group

    if make:
        dist.distributed_c10d._create_shrunk_process_group = make_ours  # type: ignore[assignment]


os.register_at_fork(after_in_child=_lines.clear)


@atexit.register
def _finish_lines() -> None:
    has_crashed = hasattr(sys, "last_value")
    for line in [] if has_crashed else list(_lines):
        line.finish()
