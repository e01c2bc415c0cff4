"""A session has room for only so many operations, and Gloo takes any number. The rest wait here, in order."""

import contextlib
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, ClassVar

from .. import _core
from .._error import Error

# A little under the session's limit, since each window may always have a few.
_MOST_IN_ALL = 15360
_LEAST_IN_EACH = 256
_LOOK_EVERY_SECONDS = 0.005


class _Queued:
    """Stands for a request until that has been posted."""

    is_in_engine = True

    def __init__(self, post: Callable[[], _core.Request]) -> None:
        self._post = post
        self._outcome: _core.Request | Error | None = None
        self._is_posted = threading.Event()

    def post(self) -> _core.Request | None:
        try:
            self._outcome = self._post()
        except Error as error:
            self._outcome = error
        del self._post
        self._is_posted.set()
        return None if isinstance(self._outcome, Error) else self._outcome

    def wait(self, seconds: float | None) -> bool:
        self._is_posted.wait(seconds)
        if isinstance(self._outcome, Error):
            raise self._outcome
        return self._outcome is not None and self._outcome.wait(seconds)


def _is_pending(request: _core.Request, seconds: float = 0) -> bool:
    with contextlib.suppress(Error):
        return not request.wait(seconds)
    return False


class Window:
    _all: ClassVar[weakref.WeakSet["Window"]] = weakref.WeakSet()
    _lock = threading.RLock()

    def __init__(self) -> None:
        self.queued: deque[_Queued] = deque()
        self._posted: deque[_core.Request] = deque()
        with self._lock:
            self._all.add(self)

    @classmethod
    def _forget_all(cls) -> None:
        cls._all, cls._lock = weakref.WeakSet(), threading.RLock()

    def post(self, post: Callable[[], _core.Request]) -> _core.Request | _Queued:
        with self._lock:
            # A request that is kept here keeps its tensors, unless somebody has waited for it.
            while self._posted and not _is_pending(self._posted[0]):
                self._posted.popleft()
            if not self.queued and self._has_room():
                self._posted.append(request := post())
                return request
            self.queued.append(waiting := _Queued(post))
            if len(self.queued) == 1:
                threading.Thread(target=self._drain, name="dpucoll-backlog", daemon=True).start()
            return waiting

    def _has_room(self) -> bool:
        return len(self._posted) < _LEAST_IN_EACH or sum(len(window._posted) for window in self._all) < _MOST_IN_ALL

    def _drain(self) -> None:
        while True:
            with self._lock:
                for window in self._all:
                    window._posted = deque(filter(_is_pending, window._posted))
                while self.queued and self._has_room():
                    if request := self.queued[0].post():
                        self._posted.append(request)
                    self.queued.popleft()
                if not self.queued:
                    return
                oldest = self._posted[0]
            _is_pending(oldest, _LOOK_EVERY_SECONDS)


os.register_at_fork(after_in_child=Window._forget_all)


class QueueingTeam:
    """Stands for a `_core.Team`. Sends and receives have windows of their own, so that neither shuts the other out."""

    def __init__(self, core: _core.Team) -> None:
        self._core, self.rank, self.size = core, core.rank, core.size
        self.collectives = Window()
        self.transfers = {"send": Window(), "receive": Window()}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._core, name)

    def post(self, call: Any, *others: Any) -> _core.Request | _Queued:
        stream = others[-1]
        if stream is not None:
            return self._core.post(call, *others)
        return self.transfers.get(call[0], self.collectives).post(lambda: self._core.post(call, *others))
