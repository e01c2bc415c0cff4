"""`dpucoll run --gloo`: groups that ask for Gloo get this backend for their CPU tensors, under Gloo's name."""

import warnings
from typing import Any

import torch
import torch.distributed as dist

from ._backend import IS_BACKEND, create

_NAME = "dpucoll_as_gloo"


def _create(options: Any, _: object) -> Any:
    # torch's C++ takes the default backend of a group that calls itself Gloo for Gloo's own class.
    group = getattr(options, "process_group", None)
    if group is not None and group._get_backend_name() == "gloo":
        group._set_default_backend(dist.ProcessGroup.BackendType.CUSTOM)
    return create(options.store, options.group_rank, options.group_size, options.timeout)


def serve_gloo() -> None:
    dist.Backend.register_backend(_NAME, _create, extended_api=True, devices=["cpu"])
    configured = dist.BackendConfig.get_device_backend_map

    def served(config: dist.BackendConfig) -> dict[str, Any]:
        backends: dict[str, Any] = configured(config)
        if backends.get("cpu") != "gloo":
            return backends
        if set(backends.values()) == {"gloo"} and not torch.accelerator.is_available():
            return {"cpu": _NAME}
        if IS_BACKEND:
            return backends | {"cpu": _NAME}
        warnings.warn("dpucoll: before torch 2.16, a group that may hold a GPU's tensors stays with Gloo", stacklevel=1)
        return backends

    dist.BackendConfig.get_device_backend_map = served  # type: ignore[method-assign, assignment]
