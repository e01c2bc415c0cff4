"""This process's session, and a pool of its registered memory, since FSDP2 allocates several times a step."""

import contextlib
import functools
import os
from collections import deque

import torch

from .. import _core
from .._session import Session, as_buffer

_MOST_IDLE_BYTES = 1 << 30

# A lease may end inside any allocation, by garbage collection, so the pool takes no lock.
_idle: deque[tuple[int, _core.Memory]] = deque(maxlen=64)


@functools.cache
def session() -> Session:
    return Session()


os.register_at_fork(after_in_child=session.cache_clear)
os.register_at_fork(after_in_child=_idle.clear)


class _Lease:
    def __init__(self, size: int) -> None:
        self.process = os.getpid()
        for entry in tuple(_idle):
            # Another thread may take it first.
            with contextlib.suppress(ValueError):
                if size <= entry[0] <= 2 * size:
                    _idle.remove(entry)
                    self.entry = entry
                    return
        self.entry = (size, session()._core.alloc(size))

    def __del__(self, idle: deque[tuple[int, _core.Memory]] = _idle, most: int = _MOST_IDLE_BYTES) -> None:
        with contextlib.suppress(AttributeError, IndexError):
            if self.process == os.getpid():
                idle.append(self.entry)
                while sum(size for size, _ in tuple(idle)) > most:
                    idle.popleft()


def allocate(count: int, dtype: torch.dtype) -> torch.Tensor:
    if count == 0:
        return torch.empty(0, dtype=dtype)
    lease = _Lease(count * dtype.itemsize)
    return torch.frombuffer(as_buffer(lease.entry[1].address, count * dtype.itemsize, lease), dtype=dtype)
