"""A call that runs on a stream. Its failure reaches whoever uses its result, or else ends the process."""

import os
import sys
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from .._error import Error
from ._work import Work


class StreamWork(dist.Work):
    """Made while `stream` is the current one. In a capture, `outcome` has finished at once."""

    def __init__(self, outcome: Work, stream: Any, device: torch.device) -> None:
        super().__init__()
        self._outcome, self._stream, self._device = outcome, stream, device
        self._module: Any = torch.get_device_module(device)
        self._passed = self._module.Event()
        self._passed.record(stream)
        self._is_watched = False

    def wait(self, timeout: timedelta | None = None) -> bool:
        """Only with a timeout does it block the host."""
        if timeout or self._outcome.is_completed():
            self._outcome.wait(timeout)
        elif not self._is_watched:
            self._is_watched = True
            self._outcome.get_future().add_done_callback(_end_process_on_failure)
        self._passed.wait(self._module.current_stream(self._device))
        return True

    def synchronize(self) -> None:
        self.wait()

    def is_completed(self) -> bool:
        return self._outcome.is_completed() and bool(self._passed.query())

    def is_success(self) -> bool:
        return self._outcome.is_success()

    def exception(self) -> Error | None:
        return self._outcome.exception()

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self._outcome.outputs

    def get_future(self) -> torch.futures.Future[Any]:
        """It has no result until the agent has answered, since DDP looks at nothing else."""
        devices = [] if self._device.type == "cpu" else [self._device]
        settled: torch.futures.Future[Any] = torch.futures.Future(devices=list(devices))

        def settle(_: object = None) -> None:
            # It notes the current stream, for its callbacks to wait for.
            with self._module.stream(self._stream):
                settled.set_result(self._outcome.outputs)

        future = settled.then(lambda _: self._outcome.result())
        if self._outcome.is_completed():
            settle()
        else:
            self._outcome.get_future().add_done_callback(settle)
        return future


def _end_process_on_failure(done: torch.futures.Future[Any]) -> None:
    """The program has gone on, and its stream would take whatever the tensors hold for a result."""
    try:
        done.value()
    except RuntimeError as error:
        print(
            f"dpucoll: ending the process, since a collective on a stream failed: {error}", file=sys.stderr, flush=True
        )
        os.abort()
