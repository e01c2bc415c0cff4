"""The futures through which torch's flight recorder learns how a call has ended."""

from typing import Any

import torch

from .._error import Error

# The values of torch's WorkResult.
_SUCCESS, _TIMEOUT, _COMM_ERROR = range(3)


def report(future: torch.futures.Future[Any], error: Error | None) -> torch.futures.Future[Any]:
    future.set_result(_SUCCESS if error is None else _TIMEOUT if error.kind == "timed_out" else _COMM_ERROR)
    return future


SUCCEEDED = report(torch.futures.Future(), None)
