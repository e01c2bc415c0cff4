"""Compression on the fabric, and buffers on a device."""

from functools import partial

from harness.lab import CACHE, DPUCOLL, ROOT, quoted
from harness.mpi import OPEN_MPI_4

from .contenders import MIB, Case, Figures, figures, ours
from .report import Report


def transformer(backend: str, wire: str, steps: int, case: Case) -> Figures:
    wrapper = f"{quoted(DPUCOLL)} run --" * (backend == "dpucoll")
    program = f"{quoted(CACHE / 'torch/bin/python')} {quoted(ROOT / 'tests/peers/transformer.py')}"
    launch = f"{OPEN_MPI_4.launch(case)} -x GLOO_SOCKET_IFNAME=eth0"
    return figures(case, f"{launch} {wrapper} {program} {backend} {wire} {steps}")


def compression(report: Report) -> None:
    case = Case(nodes=2, mbit=1000)
    race = report.race(case, others={wire: partial(ours, options=f"--wire {wire}") for wire in ("bf16", "fp8")})
    for wire, target in ("bf16", 1.9), ("fp8", 3.3):
        gain = race.own["time_us"] / race.others[wire]["time_us"]
        report.at_least(f"{case}, {wire}: speed-up over exact", gain, target)


def ddp(report: Report) -> None:
    case, title = Case(nodes=2, mbit=2000), "DDP on a small transformer, 2 nodes at 2 Gbit/s"
    runs = {"as bf16": ("dpucoll", "bf16"), "Gloo": ("gloo", "exact"), "Gloo's hook": ("gloo", "bf16")}
    others = {name: partial(transformer, *run, 23) for name, run in runs.items()}
    race = report.race(case, partial(transformer, "dpucoll", "exact", 23), {**others}, title)
    bf16, gloo, hook = (race.others[name]["time_us"] for name in runs)
    report.at_least(f"{title}: speed-up over Gloo", gloo / race.own["time_us"], 1.15)
    report.at_least(f"{title}, bf16: speed-up over Gloo", gloo / bf16, 1.5)
    report.at_least(f"{title}, bf16: speed-up over Gloo with its bf16 hook", hook / bf16, 1)
    exact, rounded = (transformer("dpucoll", wire, 200, Case(nodes=2))["loss"] for wire in ("exact", "bf16"))
    report.show("Its loss after 200 steps", exact)
    report.at_most("Its loss with bf16: % away from that", 100 * abs(rounded / exact - 1), 1)


def opencl(report: Report) -> None:
    case = Case(size=64 * MIB, memory="opencl")
    race = report.race(case, others={"by hand": partial(ours, options="--copy-by-hand")})
    report.at_least(f"{case}, on PoCL: speed-up over copying out, reducing and copying back", race.gain(), 1.3)
