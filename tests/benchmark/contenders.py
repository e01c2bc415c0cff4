"""How each contender runs one case, always inside the private hosts of netlab."""

import json
import os
import shlex
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

CACHE = Path(os.environ["DPUCOLL_CACHE"])
ROOT = Path(__file__).parents[2]
DPUCOLL = ROOT / "target/release/dpucoll"
MIB = 1 << 20

Figures = dict[str, float]


@dataclass(frozen=True)
class Case:
    collective: str = "allreduce"
    size: int = 16 * MIB
    ranks: int = 2
    nodes: int = 1
    mbit: int | None = None
    memory: str = "library"
    steps: int = 0
    blocking: bool = False

    @property
    def iterations(self) -> int:
        return 5 if self.mbit and self.size > MIB else min(401, max(9, 256 * MIB // self.size)) | 1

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
        notes = [self.memory == "heap" and "heap", self.blocking and "blocking"]
        return ", ".join(filter(None, [f"{size} {self.collective}", f"{self.ranks} ranks on {place}{rate}", *notes]))


Contender = Callable[[Case], Figures | None]


def in_lab(case: Case, line: str) -> str:
    """Runs a shell line on the first host, and returns what it printed."""
    rate = f"{case.mbit}mbit" if case.mbit else "none"
    on_first = ["sh", "-c", '$NETLAB_SSH 198.18.0.1 "$0"', line]
    done = subprocess.run([ROOT / "tests/lab/netlab", str(case.nodes), rate, *on_first], capture_output=True, text=True, timeout=900, check=False)
    if done.returncode:
        raise RuntimeError(f"{line} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def figures(case: Case, line: str) -> Figures:
    printed = [text for text in in_lab(case, line).splitlines() if text.startswith("{")]
    return {name: value for name, value in json.loads(printed[-1]).items() if not isinstance(value, str)}


@dataclass(frozen=True)
class Mpi:
    compiler: Path
    launcher: Path
    options: str = ""

    def launch(self, case: Case) -> str:
        each = case.ranks // case.nodes
        hosts = ",".join(f"198.18.0.{node + 1}:{each}" for node in range(case.nodes))
        start = f"{self.launcher} -n {case.ranks} {self.options}"
        if "mpich" in str(self.launcher):
            start = f"UCX_TLS={'tcp,self' if case.nodes > 1 else 'all'} MPIR_CVAR_NOLOCAL={int(case.nodes > 1)} {start}"
            return f"{start} -launcher ssh -launcher-exec $NETLAB_SSH -iface eth0 -hosts {hosts}"
        agent = "--prtemca plm_ssh_agent" if "openmpi5" in str(self.launcher) else "--mca plm_rsh_agent"
        start += f" --oversubscribe --bind-to none {agent} $NETLAB_SSH -H {hosts}"
        # With more ranks than cores, a rank that spins would keep the others off them.
        start += f" --mca mpi_yield_when_idle {int(case.ranks > len(os.sched_getaffinity(0)))}"
        if case.nodes > 1:
            start += " --mca btl self,tcp --mca pml ob1 -x UCX_TLS=tcp,self -x UCX_NET_DEVICES=eth0"
        return start

    def probe(self, case: Case, wrapper: str = "") -> Figures | None:
        if not self.launcher.exists():
            return None
        arguments = f"{case.collective} {case.size} {case.iterations} {case.memory} {case.steps}"
        return figures(case, f"{self.launch(case)} {wrapper} {quoted(compiled(self.compiler))} {arguments} {'blocking' * case.blocking}")


def quoted(path: Path) -> str:
    return shlex.quote(str(path))


@cache
def compiled(compiler: Path) -> Path:
    program = CACHE / f"probe-{compiler.parts[-3]}-{compiler.name}"
    environment = {**os.environ, "OMPI_CC": "gcc", "MPICH_CC": "gcc"}
    subprocess.run([compiler, "-O2", "-Wall", "-Werror", ROOT / "tests/peers/probe.c", "-o", program, f"-Wl,-rpath,{compiler.parents[1]}/lib"], env=environment, check=True)
    return program


def from_conda(folder: str, options: str = "") -> Mpi:
    return Mpi(CACHE / folder / "bin/mpicc", CACHE / folder / "bin/mpirun", options)


OPEN_MPI_4 = Mpi(Path("/usr/bin/mpicc.openmpi"), Path("/usr/bin/mpirun.openmpi"))
MPICH_4 = Mpi(Path("/usr/bin/mpicc.mpich"), Path("/usr/bin/mpirun.mpich"))
PREFIX = f"--prefix {CACHE}/openmpi5"


def ours(case: Case) -> Figures:
    line = f"{quoted(DPUCOLL)} perf {case.collective} --sizes {case.size} --memory {case.memory} --iterations {case.iterations} --json"
    line += f" --compute {case.steps}" * bool(case.steps)
    if case.nodes == 1:
        return figures(case, f"{line} -n {case.ranks}")
    meeting = "env DPUCOLL_FABRIC__LISTEN=0.0.0.0:7460 DPUCOLL_RENDEZVOUS=198.18.0.1:7460"
    return figures(case, f"{OPEN_MPI_4.launch(case)} {meeting} {line}")


def gloo(case: Case) -> Figures | None:
    python = CACHE / "torch/bin/python"
    if case.collective != "allreduce" or case.steps or not python.exists():
        return None
    probe = f"{quoted(python)} {quoted(ROOT / 'tests/peers/torch_probe.py')} gloo {case.size} {case.iterations}"
    return figures(case, f"{OPEN_MPI_4.launch(case)} -x GLOO_SOCKET_IFNAME=eth0 {probe}")


PEERS: dict[str, Contender] = {
    "Open MPI 4": OPEN_MPI_4.probe,
    "Open MPI 5": from_conda("openmpi5", PREFIX).probe,
    "UCC": from_conda("openmpi5", f"{PREFIX} --mca coll_ucc_enable 1 --mca coll_ucc_priority 100").probe,
    "MPICH 4": MPICH_4.probe,
    "MPICH 5": from_conda("mpich5").probe,
    "Gloo": gloo,
}
