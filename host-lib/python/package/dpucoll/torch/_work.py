"""One call of torch.distributed, as steps that whichever thread waits for it carries forward."""

import contextlib
import threading
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from datetime import timedelta
from typing import Any, TypeAlias

import torch
import torch.distributed as dist

from .._error import Error, Unfinished
from .._team import Team
from ._futures import Completer, Sweeper
from ._outcome import SUCCEEDED, report

Step: TypeAlias = Callable[[float | None], bool]
"""Waits for up to some seconds, and says whether it has finished."""


class Work(dist.Work):
    """`steps` yields what it must wait for, and does the host's part in between."""

    def __init__(self, team: Team, steps: Iterator[Step], outputs: Sequence[torch.Tensor], line: "Line | None") -> None:
        super().__init__()
        # It is let go of at the end, so that a work which is kept does not keep its rank in the team.
        self.team: Team | None = team
        self._line = line
        self.outputs = list(outputs)
        self._steps = steps
        self._stepping = threading.Lock()
        self._error: Error | None = None
        self._future: torch.futures.Future[Any] | None = None
        self._outcome: torch.futures.Future[Any] | None = None
        self._was_waited_for = False
        self._step = next(steps, None)
        if self._step and line:
            line.enter(self)

    @property
    def line(self) -> Hashable:
        """A work that has no order among others is a line of its own."""
        return self._line or id(self)

    def settle(self, seconds: float | None) -> bool:
        """Whether it has finished within `seconds`. It raises its error, if it had one."""
        deadline = None if seconds is None else time.monotonic() + seconds
        while step := self._step:
            try:
                if not step(None if deadline is None else deadline - time.monotonic()):
                    return False
                self._pass(step)
            except Error as error:
                self._error, self._step = error, None
            except KeyboardInterrupt:
                if self._line:
                    self._line.is_abandoned = True
                raise
        if self._line:
            self._line.leave(self)
        self.team = None
        Sweeper.forget(self)
        # Only one thread gets it.
        if unreported := vars(self).pop("_unreported", None):
            report(unreported, self._error)
        if self._error:
            raise self._error
        return True

    def _pass(self, step: Step) -> None:
        with self._stepping:
            try:
                self._step = next(self._steps, None) if self._step is step else self._step
            except BaseException as cause:
                # The steps have ended, short of their results.
                self._error = cause if isinstance(cause, Error) else Error(f"dpucoll: a call broke off: {cause!r}")
                self._step = None
                if not isinstance(cause, Exception):
                    raise

    def wait(self, timeout: timedelta | None = None) -> bool:
        seconds = timeout.total_seconds() if timeout else None
        with Completer.waiting():
            if not self.settle(seconds):
                raise Unfinished(seconds)
        # As on Gloo, a work that has been waited for has a future that is done. torchft counts on that.
        self._was_waited_for = True
        if self._future is not None:
            Completer.catch_up(self._future)
        return True

    def is_completed(self) -> bool:
        try:
            return self.settle(0)
        except Error:
            return True

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> Error | None:
        return self._error if self.is_completed() else None

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self.outputs

    def _settled_result(self) -> list[torch.Tensor]:
        self.settle(None)
        return self.outputs

    def synchronize(self) -> None:
        """A CPU has no streams."""

    def abort_team(self) -> None:
        with contextlib.suppress(Error):
            if team := self.team:
                team.abort()

    def get_future_result(self) -> torch.futures.Future[Any]:
        if self._outcome is None and self._step is None:
            return report(torch.futures.Future(), self._error) if self._error else SUCCEEDED
        if self._outcome is None:
            self._outcome = vars(self)["_unreported"] = torch.futures.Future()
            Sweeper.watch(self, is_urgent=False)
        return self._outcome

    def get_future(self) -> torch.futures.Future[Any]:
        if self._future is None:
            settled: torch.futures.Future[Any] = torch.futures.Future()
            # An error must come through `then`: DDP crashes on one that `set_exception` gave.
            self._future = settled.then(lambda done: done.value()._settled_result())
            if self._was_waited_for:
                settled.set_result(self)
            else:
                Completer.submit(self, settled)
        return self._future

    def do_before_result(self, action: Callable[[], None]) -> None:
        """It runs once the work has ended, and before a wait or a future gives the result."""

        def act(done: torch.futures.Future[Any]) -> Any:
            action()
            return done.value()

        self._future = self.get_future().then(act)


class Line:
    """Unfinished works that have an order among themselves."""

    def __init__(self) -> None:
        self.is_abandoned = False
        self._works: dict[Work, int] = {}
        self._entered = 0
        self._lock = threading.RLock()

    def enter(self, work: Work) -> None:
        with self._lock:
            self._entered += 1
            self._works[work] = self._entered

    def leave(self, work: Work) -> None:
        with self._lock:
            self._works.pop(work, None)

    def _first(self) -> tuple[Work | None, int]:
        with self._lock:
            return next(iter(self._works.items()), (None, 0))

    def is_empty(self) -> bool:
        return not self._works

    def release_finished(self) -> None:
        """Lets go of the tensors of works that nobody has waited for."""
        while self._works and (work := self._first()[0]) and work.is_completed():
            pass

    def earlier(self) -> Iterator[Step]:
        """Steps that finish every work that is in the line now."""

        def steps(last: int) -> Iterator[Step]:
            while (first := self._first())[0] and first[1] <= last:
                yield first[0].settle

        return steps(self._entered)

    def finish(self) -> None:
        """Other ranks may need this one's part of works that nobody has waited for."""
        with contextlib.suppress(Error):
            for step in () if self.is_abandoned else self.earlier():
                step(None)
