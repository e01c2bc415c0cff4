"""Threads that finish works which nobody waits for, and run their futures' callbacks."""

import atexit
import contextlib
import os
import queue
import signal
import threading
import time
from collections.abc import Hashable, Iterator
from typing import Any, ClassVar, Protocol

import torch

from .. import _core
from .._error import Error

_SLICE_SECONDS = 0.5
_SWEEP_SECONDS = 0.002, 0.2
# As many as the recorder keeps by default.
_MOST_SWEPT = 2000
_NOT_COUNTED = contextlib.nullcontext()
_closing = threading.Event()


class Work(Protocol):
    @property
    def line(self) -> Hashable: ...
    def settle(self, seconds: float | None) -> bool: ...
    def is_completed(self) -> bool: ...
    def abort_team(self) -> None: ...


Jobs = queue.SimpleQueue[tuple[Work, torch.futures.Future[Any] | None]]


class Completer(threading.Thread):
    """Runs one line's callbacks in posting order, so that collectives which they post match on every rank.

    Gloo has several threads, so a callback may block until a later one has run. Each completer therefore has a
    deputy, which takes over from one that sleeps in a callback on anything but a work.
    """

    _by_line: ClassVar[dict[Hashable, Jobs]] = {}
    _lock = threading.Lock()

    def __init__(self, line: Hashable, jobs: Jobs, leader: "Completer | None" = None) -> None:
        super().__init__(name="dpucoll-futures", daemon=True)
        self._line, self._jobs, self._leader = line, jobs, leader
        self._is_in_callback = False
        self._waits = 0
        self._retired = threading.Event()

    @classmethod
    def submit(cls, work: Work, settled: torch.futures.Future[Any] | None = None) -> None:
        if settled is not None and isinstance(threading.current_thread(), Completer):
            # The callback may wait for this future, which its own thread would have to complete.
            with cls.waiting():
                if _await(work):
                    settled.set_result(work)
            return
        with cls._lock:
            if work.line not in cls._by_line:
                cls._by_line[work.line] = queue.SimpleQueue()
                cls(work.line, cls._by_line[work.line]).start()
            cls._by_line[work.line].put((work, settled))

    @staticmethod
    def catch_up(future: torch.futures.Future[Any]) -> None:
        """Waits for the future of a work that has succeeded, unless this thread may be the one to complete it."""
        if not _closing.is_set() and not isinstance(threading.current_thread(), Completer):
            future.wait()

    @staticmethod
    def waiting() -> contextlib.AbstractContextManager[None]:
        thread = threading.current_thread()
        return thread._counting_wait() if isinstance(thread, Completer) else _NOT_COUNTED

    @contextlib.contextmanager
    def _counting_wait(self) -> Iterator[None]:
        self._waits += 1
        try:
            yield
        finally:
            self._waits -= 1

    def run(self) -> None:
        self._clock = time.pthread_getcpuclockid(threading.get_ident())
        if self._leader and not self._leader._is_relieved():
            return
        self._leader, has_deputy = None, False
        while not _closing.is_set() and not self._retired.is_set():
            try:
                work, settled = self._jobs.get(timeout=_SLICE_SECONDS)
            except queue.Empty:
                with self._lock:
                    if self._jobs.empty():
                        del self._by_line[self._line]
                        break
                continue
            if _await(work) and settled is not None:
                if not has_deputy:
                    has_deputy = True
                    Completer(self._line, self._jobs, self).start()
                self._is_in_callback = True
                settled.set_result(work)
                with self._lock:
                    self._is_in_callback = False
            del work, settled
        with self._lock:
            self._retired.set()

    def _is_relieved(self) -> bool:
        """Called by the deputy. Returns once this thread has ended, or has been stuck and must end."""
        used = 0.0
        while not self._retired.wait(_SLICE_SECONDS):
            with self._lock:
                if self._is_in_callback and not self._waits and not self._jobs.empty():
                    before, used = used, time.clock_gettime(self._clock)
                    if before == used:
                        self._retired.set()
                        return True
        return False


class Sweeper(threading.Thread):
    """Looks now and then at works that will most likely be waited for first, so handing them to a thread would not pay."""

    _works: ClassVar[dict[Work, None]] = {}
    _is_started = False
    _hurried_at = 0.0
    _alarm = threading.Event()

    @classmethod
    def watch(cls, work: Work, *, is_urgent: bool) -> None:
        cls._works[work] = None
        if is_urgent:
            before, cls._hurried_at = cls._hurried_at, time.monotonic()
            if cls._hurried_at - before > 4 * _SWEEP_SECONDS[0]:
                cls._alarm.set()
        if not cls._is_started:
            cls._is_started = True
            cls(name="dpucoll-sweeper", daemon=True).start()

    @classmethod
    def forget(cls, work: Work) -> None:
        cls._works.pop(work, None)

    @classmethod
    def forget_all(cls) -> None:
        cls._works, cls._is_started, cls._alarm = {}, False, threading.Event()

    def run(self) -> None:
        while not _closing.is_set():
            pause = min(max((time.monotonic() - self._hurried_at) / 4, _SWEEP_SECONDS[0]), _SWEEP_SECONDS[1])
            if self._alarm.wait(pause):
                self._alarm.clear()
            else:
                self._sweep()

    def _sweep(self) -> None:
        for work in list(self._works.copy())[:_MOST_SWEPT]:
            work.is_completed()


os.register_at_fork(after_in_child=Sweeper.forget_all)


def _await(work: Work) -> bool:
    """False if the interpreter ends first."""
    interrupts, was_interrupted = _core.count_interrupts(), False
    while not _closing.is_set():
        try:
            if work.settle(_SLICE_SECONDS):
                return True
        except Error:
            return True
        if was_interrupted:
            # Future.wait ignores Ctrl-C, so only the operation's end lets the main thread see it.
            work.abort_team()
        was_interrupted = (
            _core.count_interrupts() > interrupts and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        )
    return False


@atexit.register
def _stop_completers() -> None:
    """A thread that is inside torch when the interpreter ends aborts the process."""
    _closing.set()
    Sweeper._alarm.set()
    for thread in threading.enumerate():
        if isinstance(thread, Completer | Sweeper):
            thread.join()
