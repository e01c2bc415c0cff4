import ctypes
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from . import _core
from ._team import Team


def as_buffer(address: int, size: int, owner: object) -> Any:
    buffer: Any = (ctypes.c_char * size).from_address(address)
    buffer.owner = owner
    return buffer


class Session:
    """A connection to an agent: the one named, or else the one that a rank is configured to use."""

    def __init__(self, agent: str | None = None) -> None:
        self._core = _core.Session(agent)

    def world(self) -> Team:
        """Forms a new team of all the ranks that the launcher started, and waits for them."""
        return Team(self._core.world())

    def new_team_id(self) -> str:
        """An id for one team, which this process must be among those to join. Treat it as a password."""
        return self._core.new_team_id()

    def join(self, team_id: str, rank: int, size: int, *, name: str = "team") -> Team:
        """Joins without waiting for the others. Operations queue until the team has formed."""
        return Team(self._core.join(team_id, rank, size, name, False))

    def zeros(self, shape: int | Sequence[int], dtype: npt.DTypeLike = np.float64) -> npt.NDArray[Any]:
        """An array in registered memory, which the agent reaches fastest. `torch.from_numpy` keeps it there."""
        size = math.prod(np.atleast_1d(shape).tolist()) * np.dtype(dtype).itemsize
        memory = self._core.alloc(size)
        return np.frombuffer(as_buffer(memory.address, size, memory), dtype).reshape(shape)
