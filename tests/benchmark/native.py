"""The suites that measure the library itself, through `dpucoll perf`."""

import json
import os
import shlex
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from harness.lab import DPUCOLL, in_lab, quoted
from harness.mpi import OPEN_MPI_4

from .contenders import MIB, PEERS, YIELDING, Case, Figures, across_nodes, figures, figures_in, one_pass, ours, probe
from .report import LIMIT, Report

# About as long as the fastest peer takes for a 16 MiB allreduce on one node.
STEPS = 4_000_000


def allreduce(report: Report) -> None:
    for ranks, target in (2, 1.5), (4, 1.3):
        for size in 16 * MIB, 64 * MIB:
            race = report.race(case := Case(size=size, ranks=ranks), others=PEERS | {LIMIT: one_pass})
            report.at_least(f"{case}: speed-up", race.gain(), target)
            report.at_least(f"{case}: overlap %", race.own["overlap_pct"], 95)
            if race.limit:
                report.at_least(
                    f"{case}: % of the one-pass loop's speed", 100 * race.limit["time_us"] / race.own["time_us"], 90
                )
            if case == Case():
                report.at_least(f"{case}: times less host CPU", race.gain("host_cpu_us"), 100)
                both = ranks * race.own["host_cpu_us"] + race.own["agent_cpu_us"]
                report.show(f"{case}: times less CPU, host plus agent", ranks * race.best("host_cpu_us") / both)
    for case in Case(size=MIB), Case(memory="heap"):
        report.at_least(f"{case}: speed-up", report.race(case).gain(), 1)
    race = report.race(case := Case(size=8))
    report.show(f"{case}: times slower", 1 / race.gain())
    mpich = min(figures["time_us"] for name, figures in race.others.items() if "MPICH" in name)
    report.at_most(f"{case}: times slower than the faster MPICH", race.own["time_us"] / mpich, 3)
    report.show(f"{(case := Case(steps=STEPS))}: speed-up with computation", report.race(case).gain("total_us"))


def network(report: Report) -> None:
    report.at_least(f"{(case := Case(nodes=2))}, unshaped: speed-up", report.race(case).gain(), 1.5)
    race = report.race(case := Case(nodes=2, mbit=2000, steps=10 * STEPS))
    report.at_least(f"{case}: % of the wire", 100 * case.wire_us / race.own["time_us"], 95)
    report.at_least(f"{case}: overlap %", race.own["overlap_pct"], 95)
    report.show(f"{case}: speed-up", race.gain())
    report.show(f"{case}: speed-up with computation", race.gain("total_us"))


def mid_sizes(report: Report) -> None:
    """Through the peers' own probe. The shaper saves up a burst between timings, so all must pause alike."""
    for size in 64 << 10, 256 << 10, MIB, 4 * MIB:
        race = report.race(case := Case(size=size, nodes=2, mbit=2000), probe(OPEN_MPI_4, "always"))
        report.at_least(f"{case}: speed-up", race.gain(), 1)


def through_aggregators(leaves: int, case: Case) -> Figures:
    """One aggregator, with this many below it."""
    secret = "DPUCOLL_FABRIC__SECRET=a-secret-for-the-lab-alone"
    hub = f"{secret} DPUCOLL_ROLE=aggregator DPUCOLL_HTTP__LISTEN=off DPUCOLL_FABRIC__LISTEN=198.18.0.254:746"
    below = "DPUCOLL_FABRIC__AGGREGATOR=198.18.0.254:746"
    hubs = [f"{hub}0", *(f"{hub}{leaf + 1} {below}0" for leaf in range(leaves))]
    own = f"$((1 + OMPI_COMM_WORLD_RANK * {leaves} / {case.ranks}))" if leaves else "0"
    perf = f"{quoted(DPUCOLL)} perf allreduce --sizes {case.size} --iterations {case.iterations} --json"
    # The lab's first process is on the bridge. perf warms up three times, and then times two ways.
    lines = in_lab(
        case,
        "".join(f"nsenter -t 1 -n env {settings} {quoted(DPUCOLL)}-agent & " for settings in hubs)
        + f"sleep 1; {across_nodes(case)} {secret} sh -c {shlex.quote(f'{below}{own} exec {perf}')};"
        "cat /sys/class/net/eth0/statistics/tx_bytes",
    ).splitlines()
    assert json.loads(lines[-2])["algorithm"] == "aggregator"
    return figures_in(lines[-2]) | {"sent": int(lines[-1]) / (3 + 2 * case.iterations) / case.size}


def aggregator(report: Report) -> None:
    for nodes, mbit, leaves, target in (4, 1000, 0, 1.4), (8, 500, 0, 1.6), (8, 500, 2, 1.5):
        case = Case(ranks=nodes, nodes=nodes, mbit=mbit)
        title = f"{case}, {'a tree of 3 aggregators' if leaves else 'aggregator'}"
        race = report.race(case, partial(through_aggregators, leaves), YIELDING, title)
        report.at_least(f"{title}: speed-up", race.gain(), target)
        report.at_most(f"{title}: times that a node's interface sends the message", race.own["sent"], 1.05)


def growth(report: Report) -> None:
    def ratio(small: Callable[[], Figures], large: Callable[[], Figures]) -> float:
        return statistics.median(large()["time_us"] / small()["time_us"] for _ in range(report.rounds))

    report.at_most(
        "1,280 MiB against 128 MiB: times the time",
        ratio(*(partial(ours, Case(size=size * MIB)) for size in (128, 1280))),
        11,
    )
    for what in "teams", "operations":
        line = f"{quoted(DPUCOLL)} run -n 2 --nodes 2 -- {quoted(DPUCOLL.parent)}/test-rank flood {what}"
        report.at_most(
            f"10,000 {what} in flight against 1,000: times the time",
            ratio(*(partial(figures, Case(), f"{line} {n}") for n in (1000, 10000))),
            11,
        )


def agent(report: Report) -> None:
    """What an agent costs: its memory after the largest messages, and its CPU with nothing to do."""
    with tempfile.TemporaryDirectory() as folder:
        sockets = [f"{folder}/{node}.sock" for node in range(2)]
        settings = {
            "DPUCOLL_FABRIC__LISTEN": "127.0.0.1:0",
            "DPUCOLL_HTTP__LISTEN": "off",
            "DPUCOLL_LOG__LEVEL": "warn",
        }
        agents = [
            subprocess.Popen([f"{DPUCOLL}-agent"], env={**settings, "DPUCOLL_HOST__LISTEN": socket})
            for socket in sockets
        ]
        try:
            while not all(map(os.path.exists, sockets)):
                time.sleep(0.01)
            Path(folder, "host.toml").write_text(f"agents = {json.dumps(sockets)}")
            # With heap buffers, all that an agent has mapped is its own.
            perf = "perf allreduce -n 4 --sizes 1M,16M,512M --memory heap --iterations 1".split()
            subprocess.run(
                [DPUCOLL, *perf],
                env={"DPUCOLL_HOST_CONFIG": f"{folder}/host.toml"},
                stdout=subprocess.DEVNULL,
                check=True,
            )
            process = Path(f"/proc/{agents[0].pid}")
            peak = next(line for line in (process / "status").read_text().splitlines() if line.startswith("VmHWM"))
            report.at_most("Agent, after 512 MiB messages on 2 nodes: peak MiB", int(peak.split()[1]) / 1024, 64)

            def cpu_ns() -> int:
                return sum(int(file.read_text().split()[0]) for file in process.glob("task/*/schedstat"))

            before = cpu_ns()
            time.sleep(5)
            report.at_most("Agent, idle with a peer: % of a core", (cpu_ns() - before) / 5e7, 1)
        finally:
            for started in agents:
                started.terminate()
                started.wait()


def collectives(report: Report) -> None:
    for collective in "allgather", "reduce-scatter", "broadcast", "alltoall":
        race = report.race(case := Case(collective))
        report.at_least(f"{case}: speed-up", race.gain(), 1)
        report.at_least(f"{case}: overlap %", race.own["overlap_pct"], 95)
        race = report.race(case := Case(collective, ranks=4, nodes=4, mbit=1000), others=YIELDING)
        report.at_least(f"{case}: % of the wire", 100 * case.wire_us / race.own["time_us"], 90)
        report.at_least(f"{case}: overlap %", race.own["overlap_pct"], 95)
        report.show(f"{case}: speed-up", race.gain())
