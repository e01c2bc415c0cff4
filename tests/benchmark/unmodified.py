"""The suites that measure unmodified MPI and PyTorch programs."""

from harness.lab import CACHE
from harness.mpi import OPEN_MPI_4

from .contenders import MIB, MPIS, Case, figures, probe, torch
from .native import STEPS
from .report import Report

LAYER = probe(OPEN_MPI_4, "auto")
HOST = {"Open MPI 4": probe(OPEN_MPI_4)}


def mpi(report: Report) -> None:
    for case in Case(memory="heap"), Case(size=64 * MIB, memory="heap"), Case():
        race = report.race(case, LAYER, MPIS)
        report.at_least(f"MPI, {case}: speed-up", race.gain(), 1.3)
        report.at_least(f"MPI, {case}: times less host CPU", race.gain("host_cpu_us"), 30)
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
