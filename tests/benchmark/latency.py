"""The suites for small reductions across nodes, where the network's delay decides a solver's time."""

import math
import re
from dataclasses import replace
from functools import partial

from harness.lab import ROOT, Layout, in_lab, quoted
from harness.mpi import INTEL_MPI, OPEN_MPI_4, Mpi
from harness.outside import petsc

from .applications import check_prediction, plain, reported
from .contenders import Case, Figures, figures, probe
from .node import speed_ups
from .report import Report
from .scale import planned

TUNED = replace(OPEN_MPI_4, options="--mca coll_libnbc_iallreduce_algorithm 4")
TARGETS = {
    ("pipecg", 4, 1000): 1.5,
    ("pipecg", 8, 1000): 1.5,
    ("pipecg", 4, 250): 1.1,
    ("pipecg", 8, 250): 1.1,
    ("cg", 4, 1000): 1.4,
    ("cg", 8, 1000): 1.4,
    ("pipecg", 2, 0): 0.97,
    ("cg", 2, 0): 0.97,
}


def poisson(method: str, case: Case) -> str:
    program = petsc("tests/applications/petsc_poisson.py")
    return f"{program} -solves {1 if case.delay_us else 10} -ksp_type {method} -pc_type jacobi"


def solve(method: str, is_offloaded: bool, case: Case) -> Figures:
    launch = OPEN_MPI_4.offloaded(case, "auto", reports=False) if is_offloaded else TUNED.launch(case)
    return figures(case, f"{launch} {poisson(method, case)}")


def profile(method: str, mode: str, case: Case) -> Figures:
    return reported(in_lab(case, f"{TUNED.offloaded(case, mode)} {poisson(method, case)}"))


def krylov(report: Report) -> None:
    """Debian's PETSc is built for Open MPI."""
    for (method, nodes, delay_us), target in TARGETS.items():
        title = f"PETSc's {method} on {nodes} nodes, {delay_us} µs apart"
        case = Case(ranks=nodes, nodes=nodes, delay_us=delay_us)
        race = report.race(case, partial(solve, method, True), {"tuned Open MPI": partial(solve, method, False)}, title)
        if not math.isclose(race.own["norm"], race.best("norm"), rel_tol=1e-9):
            raise RuntimeError(f"{title}: the solutions differ")
        report.at_least(f"{title}: speed-up of an iteration", race.gain(), target)
        whole = report.race(case, partial(profile, method, "auto"), {"off": partial(profile, method, "never")}, title)
        check_prediction(report, title, whole.others["off"], whole.gain("wall_s"))


def cavity(is_offloaded: bool, case: Case) -> Figures:
    """Timed from its first step to its end, by the lines that it prints."""
    launch = OPEN_MPI_4.offloaded(case, "auto", reports=False) if is_offloaded else TUNED.launch(case)
    settings = f"s/PARTS/{case.ranks}/; s/END_TIME/{0.004 if case.delay_us else 0.06}/"
    prepare = f"cp -r {quoted(ROOT)}/tests/applications/cavity/* . && sed -i '{settings}' system/*"
    prepare += " && export WM_PROJECT_DIR=/usr/share/openfoam && blockMesh >log && decomposePar >log"
    stamp = """perl -MTime::HiRes=time -ne 'print time, " $_"'"""
    solver = f"env WM_PROJECT_DIR=/usr/share/openfoam icoFoam -case /mnt -parallel | {stamp}"
    printed = in_lab(case, plain(solver, prepare)(launch))
    start, end = (float(re.findall(rf"(\S+) {words}", printed)[0]) for words in ("Starting time loop", "End\n"))
    return {"time_us": 1e6 * (end - start), "courant": float(re.findall(r"Courant Number mean: (\S+)", printed)[-1])}


def foam(report: Report) -> None:
    """Debian's OpenFOAM is built for Open MPI too."""
    for nodes, delay_us, target in (4, 1000, 1.2), (8, 1000, 1.2), (2, 0, 0.97):
        title = f"OpenFOAM's icoFoam on {nodes} nodes, {delay_us} µs apart"
        case = Case(ranks=nodes, nodes=nodes, delay_us=delay_us)
        race = report.race(case, partial(cavity, True), {"tuned Open MPI": partial(cavity, False)}, title)
        if not math.isclose(race.own["courant"], race.best("courant"), rel_tol=1e-6):
            raise RuntimeError(f"{title}: the solutions differ")
        report.at_least(f"{title}: speed-up", race.gain(), target)


def small_sums(report: Report) -> None:
    hosts: list[Mpi] = [OPEN_MPI_4, INTEL_MPI]
    for mpi in hosts:
        for (call, _), gain in speed_ups(report, mpi, Layout(nodes=2), "8 kept Allreduce,Iallreduce").items():
            report.at_most(f"{call} of 8 B on 2 nodes: times the time of {mpi.name}", 1 / gain, 1.05)
    case = Case(size=8, nodes=2, memory="heap", blocking=True)
    race = report.race(case, probe(OPEN_MPI_4, "always"), {OPEN_MPI_4.name: probe(OPEN_MPI_4)})
    report.at_most(f"{case}, through the agents: times the time of Open MPI", 1 / race.gain(), 1.8)
    for nodes, target in (16, 8), (256, 16), (4096, 24):
        predicted = planned(f"allreduce --nodes {nodes} --sizes 8")
        report.at_most(f"8 B on {nodes} nodes, as `plan` predicts: µs", predicted["time_us"], target)
