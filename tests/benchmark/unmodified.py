"""The suites that measure unmodified MPI and PyTorch programs."""

import time
from collections.abc import Callable

from harness.lab import CACHE, Layout, in_lab
from harness.mpi import OPEN_MPI_4
from harness.outside import hpcc, petsc

from .contenders import MIB, MPIS, Case, Figures, figures, probe, torch
from .native import STEPS
from .report import Report

LAYER = probe(OPEN_MPI_4, "auto")
HOST = {"Open MPI 4": probe(OPEN_MPI_4)}


def mpi(report: Report) -> None:
    race = report.race(case := Case(), LAYER, MPIS)
    report.at_least(f"MPI, {case}: speed-up", race.gain(), 1.5)
    report.at_least(f"MPI, {case}: times less host CPU", race.gain("host_cpu_us"), 50)
    report.at_least(f"MPI, {case}: overlap %", race.own["overlap_pct"], 95)
    report.at_most(
        f"MPI, {(case := Case(memory='heap'))}: times slower", 1 / report.race(case, LAYER, MPIS).gain(), 1.3
    )

    race = report.race(case := Case(memory="heap", nodes=2, mbit=1000, steps=20 * STEPS), LAYER, HOST)
    host = race.others["Open MPI 4"]
    perfect = max(host["compute_us"], min(host["time_us"], race.own["time_us"]))
    saved = 100 * (host["total_us"] - race.own["total_us"]) / (host["total_us"] - perfect)
    report.at_least(f"MPI, {case}: % of what perfect overlap would save", saved, 80)

    for size in 8, 1024, 64 << 10, MIB, 4 * MIB, 16 * MIB, 64 * MIB:
        race = report.closely().race(case := Case(size=size, memory="heap", blocking=True), LAYER, HOST)
        allowed = max(1.1 * race.best("time_us"), race.best("time_us") + 0.3)
        report.at_most(
            f"MPI, {case}: times the host MPI's time", 1 / race.gain(), round(allowed / race.best("time_us"), 2)
        )


def whole_run(layout: Layout, line: str) -> Figures:
    since = time.perf_counter()
    in_lab(layout, line)
    return {"time_us": 1e6 * (time.perf_counter() - since)}


def applications(report: Report) -> None:
    def race(name: str, case: Case, run: Callable[[str], Figures]) -> None:
        host = {"Open MPI 4": lambda _: run(OPEN_MPI_4.launch(case))}
        launch = OPEN_MPI_4.offloaded(case, "auto", reports=False)
        gain = report.closely().race(case, lambda _: run(launch), host, name).gain()
        report.at_most(f"{name} on one node: times its time without us", 1 / gain, 1.05)

    race("hpcc", Case(ranks=4), lambda launch: whole_run(Case(), hpcc(launch)))
    race("PETSc's pipelined CG", Case(), lambda launch: figures(Case(), f"{launch} {petsc(300)}"))


def pytorch(report: Report) -> None:
    for folder, name in ("torch", "conda-forge's torch"), ("torch-pypi", "PyPI's torch"):
        if not (CACHE / folder).exists():
            print(f"SKIPPED {name}: tests/run --long installs it")
            continue
        for case, target in (
            (Case(size=25 * MIB, memory="heap"), 1.5),
            (Case(size=25 * MIB), 4),
            (Case("ddp", 96 * MIB), 1.3),
        ):
            race = report.race(case, torch("dpucoll", folder), {"Gloo": torch("gloo", folder)})
            report.at_least(f"{name}, {case}: speed-up over Gloo", race.gain(), target)
