"""The suites that measure unmodified MPI and PyTorch programs."""

import json
import statistics
from dataclasses import replace

from harness.lab import CACHE, Layout, in_lab
from harness.mpi import OPEN_MPI_4, OPEN_MPI_5

from .contenders import MIB, MPIS, UCC, Case, figures, probe, torch
from .native import STEPS
from .report import Report

LAYER = probe(OPEN_MPI_4, "auto")
HOST = {"Open MPI 4": probe(OPEN_MPI_4)}


def mpi(report: Report) -> None:
    race = report.race(case := Case(), LAYER, MPIS)
    report.at_least(f"MPI, {case}: speed-up", race.gain(), 1.5)
    report.at_least(f"MPI, {case}: times less host CPU", race.gain("host_cpu_us"), 50)
    report.at_least(f"MPI, {case}: overlap %", race.own["overlap_pct"], 95)

    race = report.race(case := Case(memory="heap", nodes=2, mbit=1000, steps=20 * STEPS), LAYER, HOST)
    host = race.others["Open MPI 4"]
    perfect = max(host["compute_us"], min(host["time_us"], race.own["time_us"]))
    saved = 100 * (host["total_us"] - race.own["total_us"]) / (host["total_us"] - perfect)
    report.at_least(f"MPI, {case}: % of what perfect overlap would save", saved, 80)

    case, program = Case(), OPEN_MPI_4.compiled("tests/peers/side_costs.c")
    layer = f"{OPEN_MPI_4.offloaded(case, 'always', reports=False)} {program}"
    host = {"Open MPI 4": lambda _: figures(case, f"{OPEN_MPI_4.launch(case)} {program}")}
    race = report.race(case, lambda _: figures(case, layer), host, "1,000 synchronous sends to a waiting rank")
    report.at_most("MPI, synchronous sends to a waiting rank: times the host MPI's time", 1 / race.gain(), 2)
    report.show("MPI_Comm_dup and free: times the host MPI's time", 1 / race.gain("dup_us"))


def ordinary(report: Report) -> None:
    """malloc's memory, through the layer with its defaults, against the best of the peers, bound or not."""
    bound = {mpi.name: replace(mpi, binds=True) for mpi in (OPEN_MPI_4, OPEN_MPI_5, UCC)}
    peers = MPIS | {f"{name}, bound": probe(mpi) for name, mpi in bound.items()}
    unbound = "dpucoll, unbound"
    targets = {256 << 10: 1, MIB: 1.5, 4 * MIB: 2.5, 16 * MIB: 2.5, 64 * MIB: 2.5}
    cases = {
        Case(size=size, memory="heap", blocking=blocking): target
        for blocking in (True, False)
        for size, target in targets.items()
    }
    cases |= {Case(name, memory="heap", blocking=True): 1.4 for name in ("alltoall", "broadcast", "allgather")}
    for case, target in cases.items():
        race = report.race(case, probe(bound[OPEN_MPI_4.name], "auto"), {unbound: LAYER} | peers)
        own = race.others.pop(unbound)
        report.at_least(f"MPI, {case}, default binding: speed-up", race.gain(), target)
        report.at_least(f"MPI, {case}, unbound: speed-up", race.best("time_us") / own["time_us"], target)


def overhead(report: Report) -> None:
    """Every collective at every size, with and without the layer in turn, within one job."""
    # Over TCP, Open MPI 4's own MPI_Ireduce of 256 MiB overflows a usual stack.
    program = f"prlimit --stack=unlimited {OPEN_MPI_4.compiled('tests/peers/beside_host.c', flags='-ldl')}"
    for layout in Layout(), Layout(nodes=2):
        mpi, runs = replace(OPEN_MPI_4, binds=layout.nodes == 1), {}
        for _ in range(report.rounds):
            for line in in_lab(layout, f"{mpi.offloaded(layout, 'auto', reports=False)} {program}").splitlines():
                if line.startswith("{"):
                    row = json.loads(line)
                    runs.setdefault((row["call"], row["bytes"]), []).append((row["layer_us"] - 0.3) / row["host_us"])
        ratios = {call: statistics.median(ratios) for call, ratios in runs.items()}
        worst = sorted(ratios, key=ratios.get, reverse=True)
        print(f"\n{layout.nodes} nodes, of {len(worst)} cases the worst:")
        print("\n".join(f"  {call} of {size} B: {ratios[call, size]:.2f}" for call, size in worst[:8]))
        title = f"MPI, {len(worst)} collectives and sizes on {layout.nodes} nodes"
        report.at_most(f"{title}: worst time, less 0.3 µs, over the host MPI's", ratios[worst[0]], 1.05)
        report.show(f"{title}: cases over 1.05", sum(ratio > 1.05 for ratio in ratios.values()))


def pytorch(report: Report) -> None:
    for folder, name in ("torch", "conda-forge's torch"), ("torch-pypi", "PyPI's torch"):
        if not (CACHE / folder).exists():
            print(f"SKIPPED {name}: tests/run --long installs it")
            continue
        for case, target in (
            (Case(size=25 * MIB, memory="heap"), 5),
            (Case(size=25 * MIB), 4),
            (Case("ddp", 96 * MIB), 1.3),
        ):
            race = report.race(case, torch("dpucoll", folder), {"Gloo": torch("gloo", folder)})
            report.at_least(f"{name}, {case}: speed-up over Gloo", race.gain(), target)
