"""How each contender runs one case."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from harness.lab import CACHE, DPUCOLL, ROOT, Layout, in_lab, quoted
from harness.mpi import INTEL_MPI, MPICH_4, MPICH_5, MVAPICH, OPEN_MPI_4, OPEN_MPI_5, Mpi, build

MIB = 1 << 20

Figures = dict[str, float]


@dataclass(frozen=True)
class Case(Layout):
    collective: str = "allreduce"
    size: int = 16 * MIB
    memory: str = "library"
    steps: int = 0
    blocking: bool = False

    @property
    def iterations(self) -> int:
        return (
            5
            if (self.mbit and self.size > MIB) or self.size > 64 * MIB
            else min(401, max(9, 256 * MIB // self.size)) | 1
        )

    @property
    def wire_us(self) -> float:
        """The least time in which the busiest link can carry its bytes."""
        others = (self.nodes - 1) / self.nodes
        share = {"allreduce": 2 * others, "broadcast": 1}.get(self.collective, others)
        return share * self.size * 8 / (self.mbit or float("inf"))

    def __str__(self) -> str:
        size = f"{self.size // MIB} MiB" if self.size >= MIB else f"{self.size} B"
        place = f"{self.nodes} nodes" if self.nodes > 1 else "1 node"
        rate = f" at {self.mbit} Mbit/s" if self.mbit else ""
        notes = ["heap"] * (self.memory == "heap") + ["blocking"] * self.blocking
        return ", ".join([f"{size} {self.collective}", f"{self.ranks} ranks on {place}{rate}", *notes])


Contender = Callable[[Case], Figures | None]


def figures_in(printed: str) -> Figures:
    return {
        name: value for name, value in json.loads(printed).items() if value is not None and not isinstance(value, str)
    }


def figures(layout: Layout, line: str) -> Figures:
    printed = [text for text in in_lab(layout, line).splitlines() if text.startswith("{")]
    return figures_in(printed[-1])


def probe(mpi: Mpi, offload: str | None = None, most_iterations: int = 999) -> Contender:
    def run(case: Case) -> Figures | None:
        if not mpi.tool("mpirun").exists() or (mpi in (MPICH_4, MVAPICH) and case.nodes > 1):
            return None
        launch = mpi.offloaded(case, offload, reports=False) if offload else mpi.launch(case)
        arguments = f"{case.collective} {case.size} {min(case.iterations, most_iterations)} {case.memory} {case.steps} {'blocking' * case.blocking}"
        return figures(case, f"{launch} {mpi.compiled('tests/peers/probe.c')} {arguments}")

    return run


def across_nodes(layout: Layout) -> str:
    """The start of a line that runs one of our own programs on every rank."""
    return f"{OPEN_MPI_4.launch(layout)} env"


def ours(case: Case, options: str = "") -> Figures:
    line = f"{quoted(DPUCOLL)} perf {case.collective} --sizes {case.size} --memory {case.memory} --iterations {case.iterations} --json"
    line += f" {options}"
    line += f" --compute {case.steps}" * bool(case.steps)
    return figures(case, f"{line} -n {case.ranks}" if case.nodes == 1 else f"{across_nodes(case)} {line}")


def torch(backend: str, folder: str = "torch") -> Contender:
    def run(case: Case) -> Figures | None:
        python = CACHE / folder / "bin/python"
        if case.collective not in ("allreduce", "ddp") or case.steps or not python.exists():
            return None
        wrapper = f"{quoted(DPUCOLL)} run --" if backend == "dpucoll" else ""
        program = f"{quoted(python)} {quoted(ROOT / 'tests/peers/torch_probe.py')}"
        arguments = (
            f"{backend} {'blocking' if case.blocking else case.collective} {case.size} {case.iterations} {case.memory}"
        )
        return figures(case, f"{OPEN_MPI_4.launch(case)} -x GLOO_SOCKET_IFNAME=eth0 {wrapper} {program} {arguments}")

    return run


def one_pass(case: Case) -> Figures | None:
    if (case.collective, case.ranks, case.nodes) != ("allreduce", 2, 1) or case.size < 64:
        return None
    program = build(Path("/usr/bin/gcc"), "tests/peers/one_pass.c", "-O3 -mavx2 -pthread")
    return figures(case, f"{quoted(program)} {case.size} {case.iterations}")


UCC = replace(OPEN_MPI_5, name="UCC", options="--mca coll_ucc_enable 1 --mca coll_ucc_priority 100")
MPICH_THREAD = replace(MPICH_5, name="MPICH 5 thread", options="-genv MPIR_CVAR_ASYNC_PROGRESS 1")
MPIS = {mpi.name: probe(mpi) for mpi in (INTEL_MPI, OPEN_MPI_4, OPEN_MPI_5, UCC, MPICH_4, MPICH_5, MVAPICH)}
PEERS = MPIS | {"Gloo": torch("gloo")}
# The ranks of MPICH and its kin spin, so on four or more nodes they are far behind these, and slow to measure.
YIELDING = {name: peer for name, peer in PEERS.items() if name.startswith(("Open MPI", "UCC", "Gloo"))}
