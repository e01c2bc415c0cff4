"""Where an array's or a tensor's elements lie."""

import os
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ._error import Error

Array: TypeAlias = Any
"""A contiguous NumPy array or tensor."""

USES_CUDA = os.environ.get("DPUCOLL_CUDA") == "1"

_REDUCIBLE = {
    **{f"int{bits}": (f"i{bits}", 1) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": (f"u{bits}", 1) for bits in (8, 16, 32, 64)},
    **{f"float{bits}": (f"f{bits}", 1) for bits in (16, 32, 64)},
    **{f"complex{2 * bits}": (f"f{bits}", 2) for bits in (16, 32, 64)},
    "bfloat16": ("bf16", 1),
    "float8_e4m3fn": ("e4m3", 1),
    "float8_e5m2": ("e5m2", 1),
    "bool": ("u8", 1),
}
_ON_BOOLEANS = {"sum": "max", "prod": "min"}


class Elements(NamedTuple):
    address: int
    length: int
    width: int
    type_name: str
    owner: object
    gpu: int | None = None


def elements(array: Array, *, is_written: bool) -> Elements:
    if isinstance(array, np.ndarray):
        if not array.flags.c_contiguous or array.dtype.hasobject:
            raise Error("dpucoll: the array must be C-contiguous, and hold no objects")
        if is_written and not array.flags.writeable:
            raise Error("dpucoll: the output is read-only")
        return Elements(array.ctypes.data, array.size, array.itemsize, str(array.dtype), array)
    if not hasattr(array, "data_ptr"):
        raise Error(f"dpucoll: expected a NumPy array or a tensor, not {type(array).__name__}")
    check_tensor(array)
    if not array.is_contiguous() or array.is_conj() or array.is_neg():
        raise Error("dpucoll: the tensor must be contiguous, and not a lazy conjugate or negation")
    name = str(array.dtype).removeprefix("torch.")
    gpu = array.device.index if array.is_cuda else None
    return Elements(array.data_ptr(), array.numel(), array.element_size(), name, array.untyped_storage(), gpu)


def check_tensor(tensor: Array) -> None:
    if not (tensor.is_cpu or (tensor.is_cuda and USES_CUDA)):
        raise Error(
            f"dpucoll: only CPU tensors are supported, not {tensor.device}; use .cpu(), or NCCL for this group."
            " DPUCOLL_CUDA=1 tries CUDA support that has not run on a GPU yet"
        )
    if str(tensor.layout) != "torch.strided":
        raise Error("dpucoll: only torch.distributed.all_reduce takes sparse tensors; use .to_dense()")


def reduction(type_name: str, op: str) -> tuple[str, int, str]:
    """The agent's type, how many of those make an element, and the agent's op."""
    dtype, parts = _REDUCIBLE.get(type_name, ("", 0))
    if not parts or (parts == 2 and op not in ("sum", "avg")) or (type_name, op) == ("bool", "avg"):
        raise Error(f"dpucoll: {op} is not defined on {type_name}")
    return dtype, parts, _ON_BOOLEANS.get(op, op) if type_name == "bool" else op
