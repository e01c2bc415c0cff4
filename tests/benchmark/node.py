"""The suites that measure MPI's collectives through the layer, beside the host MPI's own in the same job."""

import json
import math
import statistics
import subprocess
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from harness.lab import DPUCOLL, ROOT, Layout, in_lab
from harness.mpi import INTEL_MPI, MPICH_5, MVAPICH, OPEN_MPI_4, OPEN_MPI_5, Mpi
from matplotlib.figure import Figure

from .contenders import MIB, UCC
from .report import Report

Cell = tuple[str, int]
"""An MPI function, and the bytes of its larger buffer."""

HOSTS = [replace(mpi, binds=True) for mpi in (INTEL_MPI, OPEN_MPI_4, OPEN_MPI_5, UCC, MPICH_5, MVAPICH)]
HEADLINE = ["Allreduce", "Bcast", "Allgather", "Alltoall"]
SIZES = [8, 100, 3000, 20_000, 200_000, 1_500_000, 6_000_000, 24_000_000, 64 * MIB]
RESOLUTION_US = 0.02
"""A cost is the difference of two times, so the smallest can come out as nothing."""


def speed_ups(report: Report, mpi: Mpi, layout: Layout, arguments: str) -> dict[Cell, float]:
    """The host MPI's time over the layer's, as the median of the rounds."""
    if not mpi.tool("mpirun").exists():
        print(f"SKIPPED {mpi.name}: it is not installed")
        return {}
    # Open MPI 4's own MPI_Ireduce recurses for each segment, which overflows a usual stack.
    program = f"prlimit --stack=unlimited {mpi.compiled('tests/peers/beside_host.c', flags='-ldl')}"
    runs = defaultdict(list)
    for _ in range(report.rounds):
        printed = in_lab(layout, f"{mpi.offloaded(layout, 'auto', reports=False)} {program} {arguments}")
        for row in (json.loads(line) for line in printed.splitlines() if line.startswith("{")):
            host, layer = (max(row[name], RESOLUTION_US) for name in ("host_us", "layer_us"))
            runs[row["call"], row["bytes"]].append(host / layer)
    return {cell: statistics.median(ratios) for cell, ratios in runs.items()}


def listed(values: Iterable[object]) -> str:
    return ",".join(map(str, values))


def print_table(title: str, gains: dict[Cell, float]) -> None:
    sizes = sorted({size for _, size in gains})
    print(f"\n{title}\n{'':26}" + "".join(f"{size:10}" for size in sizes))
    for call in dict.fromkeys(call for call, _ in gains):
        cells = (f"{gains[call, size]:10.2f}" if (call, size) in gains else " " * 10 for size in sizes)
        print(f"{call:26}" + "".join(cells), flush=True)


def draw(by_peer: dict[str, dict[Cell, float]]) -> Figure:
    """Speeds are shares of ours, since only times from one job can be compared."""
    figure = Figure((12, 3.6), layout="constrained")
    plots = figure.subplots(1, len(HEADLINE), sharey=True)
    for plot, call in zip(plots, (f"MPI_{name}" for name in HEADLINE), strict=True):
        plot.axhline(1, color="black", linewidth=2.5, label="dpucoll")
        for peer, gains in by_peer.items():
            speeds = {size: 1 / gain for (own, size), gain in gains.items() if own == call}
            plot.plot(list(speeds), list(speeds.values()), marker=".", linewidth=1, label=peer)
        plot.set(title=call, xscale="log")
        plot.set_xticks([8, 1024, MIB, 64 * MIB], ["8 B", "1 KiB", "1 MiB", "64 MiB"])
        plot.grid(alpha=0.3)
    plots[0].set_ylabel("speed, with dpucoll's as 1")
    figure.legend(*plots[0].get_legend_handles_labels(), loc="outside lower center", ncols=len(by_peer) + 1)
    return figure


def blocking(report: Report) -> None:
    """It also draws target/blocking.png, which the manual shows."""
    least: dict[Cell, float] = {}
    by_peer = {}
    for mpi in HOSTS:
        by_peer[mpi.name] = gains = speed_ups(report, mpi, Layout(), f"{listed(SIZES)} kept {listed(HEADLINE)}")
        print_table(f"Speed-up over {mpi.name}", gains)
        least |= {cell: min(gain, least.get(cell, math.inf)) for cell, gain in gains.items()}
    print_table("Speed-up over the best peer", least)
    draw(by_peer).savefig(ROOT / "target/blocking.png", dpi=80)
    title = "Blocking, 8 B to 64 MiB, over the best peer"
    report.at_least(f"{title}: geometric mean", statistics.geometric_mean(least.values()), 1.5)
    report.at_least(f"{title}: least speed-up", min(least.values()), 1)
    large = [gain for (call, size), gain in least.items() if call == "MPI_Allreduce" and size >= 4 * MIB]
    report.at_least("Allreduce from 4 MiB, over the best peer: least speed-up", min(large), 1.7)


def never_slower(report: Report, title: str, gains: dict[Cell, float]) -> None:
    if gains:
        print_table(f"{title}: speed-up", gains)
        report.show(f"{title}: geometric mean of {len(gains)} speed-ups", statistics.geometric_mean(gains.values()))
        report.show(f"{title}: cases over 1.05 times its time", sum(gain < 1 / 1.05 for gain in gains.values()))
        report.at_most(f"{title}: worst time over the host MPI's", 1 / min(gains.values()), 1.05)


def overhead(report: Report) -> None:
    """Every collective, blocking and not."""
    for mpi in HOSTS[:2]:
        for buffers, name in ("fresh", "fresh buffers"), ("many", "40 arrays in turn"):
            gains = speed_ups(report, mpi, Layout(), f"64,6000,100000,2000000 {buffers}")
            never_slower(report, f"Over {mpi.name}, {name}", gains)
    gains = speed_ups(report, OPEN_MPI_4, Layout(nodes=2), "64,100000,5000000 kept")
    never_slower(report, "Over Open MPI 4 on 2 nodes", gains)


def full_nodes(report: Report) -> None:
    """Far more ranks than cores, beside an Open MPI that yields."""
    for nodes, each in (1, 9), (1, 16), (1, 64), (2, 16), (4, 8):
        layout, calls = Layout(nodes=nodes, ranks=nodes * each), HEADLINE if nodes == 1 else ["Allreduce"]
        gains = speed_ups(report, OPEN_MPI_4, layout, f"256,20000,1000000 kept {listed([*calls, 'Barrier'])}")
        never_slower(report, f"{nodes} x {each} ranks", gains)


def loops(report: Report) -> None:
    """Each kernel beside the plain loop, so that a trick which loses on this processor shows."""
    printed = subprocess.run([DPUCOLL.parent / "kernel-race"], capture_output=True, text=True, check=True).stdout
    for row in map(json.loads, printed.splitlines()):
        title = f"Kernel: {row['kernel']} of {row['bytes'] >> 10} KiB: speed-up over the plain loop"
        report.at_least(title, row["plain_us"] / row["kernel_us"], 0.95)
