"""This process's session, and a pool of its registered memory, since FSDP2 allocates several times a step."""

import contextlib
import os
from collections import deque

import torch

from .. import _core
from .._session import as_buffer


class _Connection:
    """The session that new groups use. It is replaced if other machines must reach its agent, and cannot."""

    def __init__(self) -> None:
        self._forget()
        os.register_at_fork(after_in_child=self._forget)

    def _forget(self) -> None:
        self._session: _core.Session | None = None

    def __call__(self, *, spans_machines: bool = False) -> _core.Session:
        if not self._session or (spans_machines and is_private(self._session.new_team_id())):
            self._session = _core.Session(None, spans_machines)
        return self._session


def is_private(team_id: str) -> bool:
    """Whether only its own machine can reach the id's agent."""
    return team_id.partition("@")[2].startswith(("127.", "[::1]"))


session = _Connection()


class _Pool:
    def __init__(self, most_idle_bytes: int) -> None:
        self.most_idle_bytes = most_idle_bytes
        # A lease may end inside any allocation, by garbage collection, so the pool takes no lock.
        self.idle: deque[tuple[int, _core.Memory]] = deque(maxlen=64)
        os.register_at_fork(after_in_child=self.idle.clear)

    def allocate(self, count: int, dtype: torch.dtype) -> torch.Tensor:
        if count == 0:
            return torch.empty(0, dtype=dtype)
        lease = _Lease(self, count * dtype.itemsize)
        return torch.frombuffer(as_buffer(lease.entry[1].address, count * dtype.itemsize, lease), dtype=dtype)


class _Lease:
    def __init__(self, pool: _Pool, size: int) -> None:
        self.pool, self.process = pool, os.getpid()
        for entry in tuple(pool.idle):
            # Another thread may take it first.
            with contextlib.suppress(ValueError):
                if size <= entry[0] <= 2 * size:
                    pool.idle.remove(entry)
                    self.entry = entry
                    return
        self.entry = (size, session().alloc(size))

    def __del__(self) -> None:
        with contextlib.suppress(AttributeError, IndexError):
            idle, most = self.pool.idle, self.pool.most_idle_bytes
            if self.process == os.getpid() and self.entry[0] <= most:
                idle.append(self.entry)
                while sum(size for size, _ in tuple(idle)) > most:
                    idle.popleft()


# The program has not asked for stand-ins, so little of them may stay.
STAGING = _Pool(64 << 20)
allocate = _Pool(1 << 30).allocate
