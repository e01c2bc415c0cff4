"""The suites for large clusters: many real agents on this machine, and more in the timed simulator."""

import json
import statistics
import subprocess
from functools import partial

from harness.lab import DPUCOLL, Layout, quoted

from .contenders import MIB, Case, Figures, figures, ours
from .report import Report


def agents(report: Report) -> None:
    def median(line: str, nodes: int) -> Figures:
        runs = [figures(Layout(), line.format(f"-n {nodes} --nodes {nodes}")) for _ in range(report.rounds)]
        print(f"{nodes} agents:", *runs, sep="\n  ", flush=True)
        return {name: statistics.median(run[name] for run in runs) for name in runs[0]}

    perf = f"{quoted(DPUCOLL)} perf allreduce {{}} --sizes 1M --iterations 9 --json"
    few, many = (median(perf, nodes)["agent_cpu_us"] / nodes for nodes in (16, 128))
    report.at_most("128 agents against 16: times one's CPU for a 1 MiB allreduce", many / few, 1.5)
    shrink = partial(median, f"{quoted(DPUCOLL)} run {{}} -- {quoted(DPUCOLL.parent)}/test-rank shrink-once")
    small, large = shrink(32), shrink(128)
    report.at_most("128 agents against 32: times the time to shrink", large["time_us"] / small["time_us"], 8)
    report.at_most("128 agents: links open after a 65 KiB allreduce", large["peers"], 32)


def planned(arguments: str) -> Figures:
    printed = subprocess.check_output([DPUCOLL, "plan", *arguments.split(), "--json"], text=True)
    print(f"plan {arguments}: {printed}", end="", flush=True)
    return json.loads(printed)


def simulated(report: Report) -> None:
    large = planned("allreduce --nodes 16 --sizes 256M --simulate")
    report.at_most("Simulated BlueField-3, 256 MiB: times the host's", large["time_us"] / large["host_time_us"], 1.15)
    for caller, flags in ("MPI's", "--blocking --mpi"), ("the library's", "--blocking"):
        alone = planned(f"allreduce --nodes 16 --sizes 256M --simulate --no-host-agent {flags}")
        title = f"The same with no agent on the host, in {caller} blocking call"
        report.at_most(title, alone["time_us"] / alone["host_time_us"], 1.5)
    case = "allreduce --sizes 16M --ranks-per-node 1 --threads 4 --nodes"
    few, many = (planned(f"{case} {nodes} --simulate") for nodes in (16, 4096))
    report.at_most("Simulated, 16 MiB, 4,096 nodes against 16: times the time", many["time_us"] / few["time_us"], 2)
    report.at_most("Simulated, 16 MiB, 4,096 nodes: peers", many["connections"], 128)
    report.show("The same: plan's error %", 100 * planned(f"{case} 4096")["time_us"] / many["time_us"] - 100)


def plan(report: Report) -> None:
    for collective in "allreduce", "allgather", "reduce-scatter", "broadcast", "alltoall", "reduce":
        for nodes, mbit, size in (2, 2000, 16 * MIB), (3, 500, 6 * MIB), (4, 1000, 16 * MIB):
            case = Case(collective, size, ranks=nodes, nodes=nodes, mbit=mbit)
            cluster = f"--nodes {nodes} --ranks-per-node 1 --link-rate {mbit}mbit --latency 30us --sizes {size}"
            predicted = planned(f"{collective} {cluster} --no-host-agent --threads 1")
            report.show(f"{case}: plan's error %", 100 * predicted["time_us"] / ours(case)["time_us"] - 100)
