"""Work that asks the core directly, and futures that a thread completes in order."""

import atexit
import contextlib
import queue
import signal
import threading
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, ClassVar

import torch
import torch.distributed as dist

from .. import _core
from .._error import Error
from .._team import Request, Team
from ._staging import Staging

_SLICE_SECONDS = 0.5
_closing = threading.Event()


class Work(dist.Work):
    def __init__(
        self, team: Team, requests: Sequence[Request], staging: Staging, outputs: Sequence[torch.Tensor]
    ) -> None:
        super().__init__()
        self.team = team
        self._requests = requests
        self._staging = staging
        self._outputs = list(outputs)
        self._delivering = threading.Lock()
        self._future: torch.futures.Future[Any] | None = None
        # Sends and receives may finish in any order, so each of those has a lane of its own.
        self.lane: object = team

    def wait(self, timeout: timedelta | None = None) -> bool:
        for request in self._requests:
            request.wait(timeout.total_seconds() if timeout else None)
        with self._delivering:
            self._staging.deliver()
        return True

    def is_completed(self) -> bool:
        try:
            return all(request.test() for request in self._requests) and self.wait()
        except Error:
            return True

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> Error | None:
        try:
            all(request.test() for request in self._requests)
        except Error as error:
            return error
        return None

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self._outputs

    def get_future(self) -> torch.futures.Future[Any]:
        if self._future is None:
            settled: torch.futures.Future[Any] = torch.futures.Future()
            # An error must come through `then`: DDP crashes on one that `set_exception` gave.
            self._future = settled.then(lambda done: done.value().result())
            Completer.submit(self, settled)
        return self._future


class Completer(threading.Thread):
    """Runs one team's callbacks in posting order, so that collectives which they post match on every rank."""

    _by_lane: ClassVar[dict[object, "Completer"]] = {}
    _lock = threading.Lock()

    def __init__(self, lane: object) -> None:
        super().__init__(name="dpucoll-futures", daemon=True)
        self._lane = lane
        self._queue: queue.SimpleQueue[tuple[Work, torch.futures.Future[Any]]] = queue.SimpleQueue()

    @classmethod
    def submit(cls, work: Work, settled: torch.futures.Future[Any]) -> None:
        if isinstance(threading.current_thread(), Completer):
            # The callback may wait for this future, which its own thread would have to complete.
            _complete(work, settled)
            return
        with cls._lock:
            if work.lane not in cls._by_lane:
                cls._by_lane[work.lane] = cls(work.lane)
                cls._by_lane[work.lane].start()
            cls._by_lane[work.lane]._queue.put((work, settled))

    def run(self) -> None:
        while not _closing.is_set():
            try:
                _complete(*self._queue.get(timeout=_SLICE_SECONDS))
            except queue.Empty:
                with self._lock:
                    if self._queue.empty():
                        del self._by_lane[self._lane]
                        return


def _complete(work: Work, settled: torch.futures.Future[Any]) -> None:
    interrupts, was_interrupted = _core.count_interrupts(), False
    while not _closing.is_set():
        with contextlib.suppress(Error, TimeoutError):
            work.wait(timedelta(seconds=_SLICE_SECONDS))
        if work.is_completed():
            settled.set_result(work)
            return
        if was_interrupted:
            # Future.wait ignores Ctrl-C, so only the operation's end lets the main thread see it.
            with contextlib.suppress(Error):
                work.team.abort()
        was_interrupted = (
            _core.count_interrupts() > interrupts and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        )


@atexit.register
def _stop_completers() -> None:
    """A thread that is inside torch when the interpreter ends aborts the process."""
    _closing.set()
    for thread in threading.enumerate():
        if isinstance(thread, Completer):
            thread.join()
