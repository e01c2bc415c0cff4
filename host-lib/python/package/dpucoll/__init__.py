"""Collectives on NumPy arrays and CPU tensors, which an agent finishes while Python goes on.

    team = dpucoll.Session().world()
    request = team.allreduce(gradients)
    ...
    request.wait()

Start the program with `dpucoll run`. For torch.distributed, import `dpucoll.torch`.
"""

from . import _core
from ._error import Error
from ._session import Session
from ._team import Grown, Request, Shrunk, Team

__all__ = ["Error", "Grown", "Request", "Session", "Shrunk", "Team"]
__version__ = _core.VERSION
