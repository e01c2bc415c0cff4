"""Compiling for each MPI, and launching with it."""

import os
import subprocess
import zlib
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from .lab import CACHE, DPUCOLL, ROOT, Layout, quoted


@dataclass(frozen=True)
class Mpi:
    name: str
    prefix: Path
    suffix: str = ""
    options: str = ""
    binds: bool = False
    """Leaves Open MPI's default, a core for each rank. The lab's nodes share their cores, so it suits one node."""

    def tool(self, name: str) -> Path:
        return self.prefix / "bin" / (name + self.suffix)

    def launch(self, layout: Layout) -> str:
        each = layout.ranks // layout.nodes
        hosts = ",".join(f"198.18.0.{node + 1}:{each}" for node in range(layout.nodes))
        start = f"{quoted(self.tool('mpirun'))} -n {layout.ranks} {self.options}"
        if self.name == "Intel MPI":
            return self._launch_intel(layout, start)
        if self.name == "MVAPICH" and layout.nodes == 1:
            return f"UCX_TLS=self,sm {start} -launcher fork -hosts 127.0.0.1 {'-bind-to core' * self.binds}"
        if self.name.startswith(("MPICH", "MVAPICH")):
            # With or without dpucoll, MPICH 4.0 often hangs in MPI_Finalize over TCP.
            uses_tcp = layout.nodes > 1 and self != MPICH_4
            start = f"UCX_TLS={'tcp,self' if uses_tcp else 'self,sm'} MPIR_CVAR_NOLOCAL={int(layout.nodes > 1)} {start}"
            return f"{start} -launcher ssh -launcher-exec $NETLAB_SSH -iface eth0 -hosts {hosts}"
        start += " --mca plm_rsh_agent" if self.suffix else f" --prefix {quoted(self.prefix)} --prtemca plm_ssh_agent"
        start += f" $NETLAB_SSH --oversubscribe {'' if self.binds else '--bind-to none'} -H {hosts}"
        # With more ranks than cores, a rank that spins would keep the others off them.
        start += f" --mca mpi_yield_when_idle {int(layout.ranks > len(os.sched_getaffinity(0)))}"
        if layout.nodes > 1:
            start += " --mca btl self,tcp --mca pml ob1 -x UCX_TLS=tcp,self -x UCX_NET_DEVICES=eth0"
        return start

    def _launch_intel(self, layout: Layout, start: str) -> str:
        prefix = quoted(self.prefix)
        settings = f"I_MPI_ROOT={prefix} FI_PROVIDER_PATH={prefix}/lib LD_LIBRARY_PATH={prefix}/lib"
        settings += " I_MPI_PIN_PROCESSOR_LIST=0,1" if self.binds else " I_MPI_PIN=0"
        start = start.replace("mpirun", "mpiexec")
        if layout.nodes == 1:
            return f"{settings} I_MPI_FABRICS=shm {start} -bootstrap fork -hosts 127.0.0.1"
        hosts = ",".join(f"198.18.0.{node + 1}" for node in range(layout.nodes))
        start += f" -bootstrap rsh -bootstrap-exec $NETLAB_SSH -localhost 198.18.0.1 -hosts {hosts}"
        return f"{settings} FI_PROVIDER=tcp FI_TCP_IFACE=eth0 {start} -ppn {layout.ranks // layout.nodes}"

    def offloaded(self, layout: Layout, mode: str, reports: bool = True) -> str:
        return f"{self.launch(layout)} env DPUCOLL_MPI_OFFLOAD={mode} DPUCOLL_MPI_REPORT={int(reports)} {quoted(DPUCOLL)} run --mpi --"

    def compiled(self, source: str, compiler: str = "mpicc", flags: str = "") -> str:
        if self.name == "Intel MPI":
            # Its wrapper does not find the headers where pip puts them.
            flags += f" -I{self.prefix}/include -L{self.prefix}/lib -lmpi -Wl,-rpath,{self.prefix}/lib"
            return quoted(build(Path("/usr/bin", "g++" if compiler == "mpicxx" else "gcc"), source, flags))
        return quoted(build(self.tool(compiler), source, f"{flags} -Wl,-rpath,{self.prefix}/lib"))


@cache
def build(compiler: Path, source: str, flags: str) -> Path:
    program = CACHE / f"{Path(source).stem}-{compiler.parts[-3]}-{compiler.name}-{zlib.crc32(flags.encode()):x}"
    compilers = {
        f"{family}_{name}": tool for family in ("OMPI", "MPICH") for name, tool in (("CC", "gcc"), ("CXX", "g++"))
    }
    command = [str(compiler), "-O2", "-Wall", "-Werror", str(ROOT / source), "-o", str(program), *flags.split()]
    subprocess.run(command, env=os.environ | compilers, check=True)
    return program


OPEN_MPI_4 = Mpi("Open MPI 4", Path("/usr"), ".openmpi")
OPEN_MPI_5 = Mpi("Open MPI 5", CACHE / "openmpi5")
MPICH_4 = Mpi("MPICH 4", Path("/usr"), ".mpich")
MPICH_5 = Mpi("MPICH 5", CACHE / "mpich5")
INTEL_MPI = Mpi("Intel MPI", CACHE / "intel")
MVAPICH = Mpi("MVAPICH", CACHE / "mvapich")
