"""A process group for torchft's Manager."""

from torch._C._distributed_c10d import ProcessGroup, Store
from torchft.process_group import ProcessGroupWrapper

from ._backend import new_group

__all__ = ["ProcessGroupDpucoll"]


class ProcessGroupDpucoll(ProcessGroupWrapper):  # type: ignore[misc]
    """Use it where torchft's examples have ProcessGroupGloo."""

    def _create_pg(self, store: Store, rank: int, world_size: int) -> ProcessGroup:
        return new_group(store, rank, world_size, self._timeout, name="torchft")

    def getBackendName(self) -> str:
        return "torchft-dpucoll"
