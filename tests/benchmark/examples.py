"""The suites that measure the programs in host-lib/examples."""

from functools import partial

from harness.lab import DPUCOLL, quoted

from .contenders import Case, Figures, across_nodes, figures
from .report import Report

RUN = f"{quoted(DPUCOLL)} run -- {quoted(DPUCOLL.parent)}"


def delayed(program: str, case: Case) -> Figures:
    return figures(case, f"{across_nodes(case)} {RUN}/{program}")


def cg(report: Report) -> None:
    for nodes, side in (2, 48), (2, 96), (4, 96), (8, 96):
        program, title = f"cg --poisson {side}", f"CG, {side}³ on {nodes} nodes, 1 ms apart"
        race = report.race(
            Case(ranks=nodes, nodes=nodes, delay_us=1000),
            partial(delayed, f"{program} --pipelined"),
            {"classic": partial(delayed, program)},
            title,
        )
        removed = 100 - 100 / race.gain("reduction_wait_us")
        # With more ranks than cores, a wait is mostly for a core.
        if (nodes, side) == (2, 96):
            report.at_least(f"{title}: % of the wait for reductions removed", removed, 90)
        else:
            report.show(f"{title}: % of the wait for reductions removed", removed)
        report.show(f"{title}: speed-up", race.gain())


def summa(report: Report) -> None:
    def run(ahead: int, case: Case) -> Figures:
        return figures(case, f"{across_nodes(case)} {RUN}/summa 4096 4096 4096 --ahead {ahead}")

    for nodes in 2, 4:
        title = f"SUMMA, 4096³ on {nodes} nodes at 1000 Mbit/s"
        race = report.race(
            Case(ranks=nodes, nodes=nodes, mbit=1000), partial(run, 8), {"no overlap": partial(run, 0)}, title
        )
        report.at_least(f"{title}: % of broadcast time hidden", 100 - 100 / race.gain("broadcast_wait_us"), 90)
        report.show(f"{title}: speed-up", race.gain())


def kernels(report: Report) -> None:
    """Each device is one core. With the flags, rank 1's compiles without optimising, and is the slower."""
    for title, flags in (
        ("equal", ""),
        ("unequal", "[ $DPUCOLL_RANK = 0 ] || export POCL_EXTRA_BUILD_FLAGS=-cl-opt-disable;"),
    ):
        program = f"{flags} POCL_MAX_PTHREAD_COUNT=1 exec {quoted(DPUCOLL.parent)}/kernels --scale 64"
        runs = sorted(
            (
                figures(Case(), f"{quoted(DPUCOLL)} run -n 2 --nodes 2 -- sh -c '{program}'")
                for _ in range(report.rounds)
            ),
            key=lambda run: run["time_us"],
        )
        run = runs[len(runs) // 2]
        report.show(f"OpenCL, 2 {title} devices: speed-up over the first alone", run["one_device_us"] / run["time_us"])
        report.show(f"OpenCL, 2 {title} devices: % of the work that the first took", 100 * run["shares"][0])
