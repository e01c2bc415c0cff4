"""`dpucoll run --gloo`: groups that ask for Gloo get this backend for their CPU tensors, under Gloo's name."""

import sys
import warnings
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist

from ._backend import IS_BACKEND, create, new_group

_NAME = "dpucoll_as_gloo"


def _create(options: Any, _: object) -> Any:
    # torch's C++ takes the default backend of a group that calls itself Gloo for Gloo's own class.
    group = getattr(options, "process_group", None)
    if group is not None and group._get_backend_name() == "gloo":
        group._set_default_backend(dist.ProcessGroup.BackendType.CUSTOM)
    return create(options, "gloo" if IS_BACKEND else "dpucoll")


def _serve_torchft(module: Any) -> None:
    """torchft builds Gloo's class by itself."""
    if torch.accelerator.is_available():
        warnings.warn("dpucoll: torchft's Gloo group may hold a GPU's tensors, so it stays with Gloo", stacklevel=1)
        return
    module.ProcessGroupGloo._create_pg = lambda group, store, rank, size: new_group(
        store, rank, size, group._timeout, name="torchft"
    )
    module.ProcessGroupBabyGloo._create_pg = staticmethod(lambda *place: new_group(*place, name="torchft"))


class _TorchftFinder:
    """Has `_serve_torchft` called once the program has imported that, which may be what is importing torch."""

    @staticmethod
    def find_spec(name: str, path: Any, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name == "torchft.process_group" else None
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_serve(module: ModuleType) -> None:
                execute(module)
                _serve_torchft(module)

            spec.loader.exec_module = execute_and_serve  # type: ignore[method-assign]
        return spec


def serve_gloo() -> None:
    sys.meta_path.insert(0, _TorchftFinder)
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
