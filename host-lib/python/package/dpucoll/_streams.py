"""The library's side of torch's CUDA streams."""

import functools

from . import _core


def current(gpu: int) -> _core.CudaStream:
    import torch

    with torch.cuda.device(gpu):
        return _known(gpu, torch.cuda.current_stream().cuda_stream)


@functools.cache
def _known(gpu: int, handle: int) -> _core.CudaStream:
    """Every GPU's default stream has the handle 0."""
    return _core.CudaStream(handle)
