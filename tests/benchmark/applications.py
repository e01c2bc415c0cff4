"""The suite that runs whole applications, unmodified, with and without the layer."""

import json
import math
import re
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from harness.lab import CACHE, ROOT, in_lab, quoted
from harness.mpi import OPEN_MPI_4
from harness.outside import hpcc

from .contenders import Case, Contender, Figures
from .report import Report

INPUTS = quoted(ROOT / "tests/applications")
HOST = OPEN_MPI_4.name
ONE, TWO = Case(), Case(nodes=2, mbit=1000)
SILICON = f"{INPUTS}/espresso_silicon.in"
ESPRESSO_ENERGY = r"!\s+total energy\s+=\s+(\S+)"


@dataclass(frozen=True)
class Application:
    name: str
    line: Callable[[str], str]
    """From the launcher's part of a shell line to all of it."""
    result: str = r'"result": ([^,}]+)'
    tuning: str = ""
    """The host MPI's best settings for it."""

    def contender(self, mode: str | None, results: list[float], reports: bool = False) -> Contender:
        def run(case: Case) -> Figures:
            options = f"-x OMP_NUM_THREADS=1 -x OPENBLAS_NUM_THREADS=1 {self.tuning * (mode in (None, 'never'))}"
            mpi = replace(OPEN_MPI_4, options=options, binds=case.nodes == 1 and case.ranks == 2)
            since = time.perf_counter()
            printed = in_lab(case, self.line(mpi.offloaded(case, mode, reports) if mode else mpi.launch(case)))
            seconds = time.perf_counter() - since
            results.append(float(re.findall(self.result, printed)[-1]))
            if not math.isclose(results[-1], results[0], rel_tol=1e-6):
                raise RuntimeError(f"{self.name} gave {results[-1]}, and before that {results[0]}")
            # A program that times its own loop leaves out its start.
            own = next((json.loads(line) for line in printed.splitlines() if line.startswith('{"')), {})
            figures = {"time_us": own.get("time_us", 1e6 * own.get("seconds", seconds)), "whole_s": seconds}
            figures |= reported(printed)
            if found := re.search(r"transfer_time: (\S+) us", printed):
                figures["collectives_us"] = float(found[1])
            return figures

        return run


def reported(printed: str) -> Figures:
    """The figures of the layer's report, if it printed one."""
    figures = {}
    if found := re.search(r"collectives took \S+ s of (\S+) s, or (\S+)%", printed):
        figures |= {"wall_s": float(found[1]), "share_pct": float(found[2])}
    if found := re.search(r"it would (save|cost) about (\S+)%", printed):
        figures["predicted_pct"] = float(found[2]) * (1 if found[1] == "save" else -1)
    return figures


def plain(command: str, before: str = "true") -> Callable[[str], str]:
    return lambda launch: f"mount -t tmpfs tmpfs /mnt && cd /mnt && {before} && {launch} {command}"


def measure(report: Report, application: Application, case: Case, mode: str = "auto") -> tuple[str, float]:
    """Returns a title and the speed-up."""
    title = f"{application.name}, {'1 node' if case.nodes == 1 else '2 nodes at 1 Gbit/s'}"
    title += f", {mode}" * (mode != "auto")
    results: list[float] = []
    whole = report.race(case, application.contender(mode, results), {HOST: application.contender(None, results)}, title)
    if mode == "auto":
        check_prediction(
            report, title, application.contender("never", results, reports=True)(case), whole.gain("whole_s")
        )
    return title, whole.gain()


def check_prediction(report: Report, title: str, profile: Figures | None, gain: float) -> None:
    """The report costs time of its own, so `profile` is of a run of its own."""
    if profile:
        predicted, measured = profile["predicted_pct"], 100 * (1 - 1 / gain)
        report.show(f"{title}: % of the time in collectives, without us", profile["share_pct"])
        what = f"{title}: points between the predicted saving, {predicted:.1f}%, and the measured {measured:.1f}%"
        report.at_most(what, abs(predicted - measured), 5)


def transfer_time(application: Application, mode: str, results: list[float]) -> Contender:
    """Its time in collectives with every rank present, which `transfer_time.c` measures."""
    timer = OPEN_MPI_4.compiled("tests/peers/transfer_time.c", flags="-shared -fPIC")
    preload = f"""sh -c 'LD_PRELOAD={timer}:$LD_PRELOAD exec "$@"' -"""
    return replace(application, line=lambda launch: application.line(f"{launch} {preload}")).contender(mode, results)


def solvers(report: Report) -> None:
    """Those whose collectives are large and blocking."""
    finer = f"sed 's/ecutwfc=14/ecutwfc=50/; s/conv_thr=1e-4/conv_thr=1e-1/' {SILICON} >finer.in"
    pseudopotential = "cp $(find /usr/share/abinit -name 14si.pspnc | head -1) ."
    lu = next(Path("/usr/lib").glob("*/scalapack/openmpi-tests/xdlu"))
    for application in (
        Application("Quantum ESPRESSO at 50 Ry", plain("pw.x -i /mnt/finer.in", finer), ESPRESSO_ENERGY),
        Application(
            "ABINIT",
            plain("abinit abinit_silicon.abi", f"{pseudopotential} && cp {INPUTS}/abinit_silicon.abi ."),
            r"etotal\s+(-\S+)",
        ),
        Application(
            "ScaLAPACK's LU",
            plain(quoted(lu), f"cp {INPUTS}/scalapack_lu.dat LU.dat"),
            r"([1-9]\d*) tests completed and passed",
        ),
    ):
        results: list[float] = []
        ours, hosts = (transfer_time(application, mode, results) for mode in ("auto", "never"))
        race = report.race(ONE, ours, {HOST: hosts}, application.name)
        report.at_least(f"{application.name}: times less time in collectives", race.gain("collectives_us"), 1.3)
        host = race.others[HOST]
        report.show(
            f"{application.name}: their % of the run, without us", 100 * host["collectives_us"] / host["time_us"]
        )
        report.show(f"{application.name}: speed-up", race.gain())
        profile = application.contender("never", results, reports=True)(ONE)
        check_prediction(report, application.name, profile, race.gain())


def applications(report: Report) -> None:
    espresso = Application("Quantum ESPRESSO", plain(f"pw.x -i {SILICON}"), ESPRESSO_ENERGY)
    cp2k = Application("CP2K", plain(f"cp2k.psmp {INPUTS}/cp2k_water.inp"), r"ENERGY\| Total.*\s(\S+)")
    gpaw = Application("GPAW", plain(f"/usr/bin/python3 {INPUTS}/gpaw_silicon.py"))
    training = plain(f"{quoted(CACHE)}/heat/bin/python {INPUTS}/heat_training.py")
    heat = Application("Heat's training loop", training, tuning="--mca coll_libnbc_iallreduce_algorithm 1")
    cube = OPEN_MPI_4.compiled("tests/applications/fftw_cube.c", flags="-lfftw3_mpi -lfftw3 -lm")

    if (CACHE / "heat").exists():
        for case, target in (ONE, 1.2), (TWO, 1.25):
            title, gain = measure(report, heat, case)
            report.at_least(f"{title}: speed-up over the tuned host MPI", gain, target)
    else:
        print("SKIPPED Heat: it needs micromamba")
    for application in espresso, cp2k, gpaw:
        for case in ONE, TWO:
            title, gain = measure(report, application, case)
            report.at_most(f"{title}: times its time without us", 1 / gain, 1.03)
    title, gain = measure(report, espresso, TWO, "always")
    report.at_most(f"{title}: times its time without us", 1 / gain, 1.05)
    for application, case in (
        (Application("FFTW-MPI", plain(cube)), ONE),
        (Application("mpi4py-fft", plain(f"/usr/bin/python3 {INPUTS}/pencil_fft.py")), ONE),
        (Application("hpcc", hpcc, r"\nSuccess=(1)"), Case(ranks=4)),
    ):
        title, gain = measure(report, application, case)
        report.at_most(f"{title}: times its time without us", 1 / gain, 1.05)
