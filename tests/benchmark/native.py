"""The suites that measure the library itself, through `dpucoll perf`."""

import json
import os
import subprocess
import tempfile
import time
from pathlib import Path

from harness.lab import DPUCOLL

from .contenders import MIB, Case, ours
from .report import Report

# About as long as the fastest peer takes for a 16 MiB allreduce on one node.
STEPS = 4_000_000


def allreduce(report: Report) -> None:
    for ranks, target in (2, 1.5), (4, 1.3):
        for size in 16 * MIB, 64 * MIB:
            race = report.race(case := Case(size=size, ranks=ranks))
            report.at_least(f"{case}: speed-up", race.gain(), target)
            report.at_least(f"{case}: overlap %", race.own["overlap_pct"], 95)
            if case == Case():
                report.at_least(f"{case}: times less host CPU", race.gain("host_cpu_us"), 50)
                both = ranks * race.own["host_cpu_us"] + race.own["agent_cpu_us"]
                report.show(f"{case}: times less CPU, host plus agent", ranks * race.best("host_cpu_us") / both)
    report.at_least(f"{(case := Case(size=MIB))}: speed-up", report.race(case).gain(), 1)
    report.at_most(f"{(case := Case(memory='heap'))}: times slower", 1 / report.race(case).gain(), 1.3)
    report.show(f"{(case := Case(size=8))}: times slower", 1 / report.race(case).gain())
    report.show(f"{(case := Case(steps=STEPS))}: speed-up with computation", report.race(case).gain("total_us"))

    race = report.race(case := Case(nodes=2, mbit=2000))
    report.at_least(f"{case}: % of the wire", 100 * case.wire_us / race.own["time_us"], 95)
    report.at_least(f"{case}: overlap %", race.own["overlap_pct"], 95)
    report.show(f"{case}: speed-up", race.gain())
    race = report.race(case := Case(nodes=2, mbit=2000, steps=10 * STEPS))
    report.show(f"{case}: speed-up with computation", race.gain("total_us"))


def agent(report: Report) -> None:
    """What an agent costs: its memory after the largest messages, and its CPU with nothing to do."""
    with tempfile.TemporaryDirectory() as folder:
        sockets = [f"{folder}/{node}.sock" for node in range(2)]
        settings = {"DPUCOLL_FABRIC__LISTEN": "127.0.0.1:0", "DPUCOLL_HTTP__LISTEN": "off", "DPUCOLL_LOG__LEVEL": "warn"}
        agents = [subprocess.Popen([f"{DPUCOLL}-agent"], env={**settings, "DPUCOLL_HOST__LISTEN": socket}) for socket in sockets]
        try:
            while not all(map(os.path.exists, sockets)):
                time.sleep(0.01)
            Path(folder, "host.toml").write_text(f"agents = {json.dumps(sockets)}")
            # With heap buffers, all that an agent has mapped is its own.
            perf = "perf allreduce -n 4 --sizes 1M,16M,512M --memory heap --iterations 1".split()
            subprocess.run([DPUCOLL, *perf], env={"DPUCOLL_HOST_CONFIG": f"{folder}/host.toml"}, stdout=subprocess.DEVNULL, check=True)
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
        race = report.race(case := Case(collective, ranks=4, nodes=4, mbit=1000))
        report.at_least(f"{case}: % of the wire", 100 * case.wire_us / race.own["time_us"], 90)
        report.at_least(f"{case}: overlap %", race.own["overlap_pct"], 95)
        report.show(f"{case}: speed-up", race.gain())


def plan(report: Report) -> None:
    for collective in "allreduce", "allgather", "reduce-scatter", "broadcast", "alltoall", "reduce":
        for nodes, mbit, size in (2, 2000, 16 * MIB), (3, 500, 6 * MIB), (4, 1000, 16 * MIB):
            case = Case(collective, size, ranks=nodes, nodes=nodes, mbit=mbit)
            cluster = f"--nodes {nodes} --ranks-per-node 1 --link-rate {mbit}mbit --latency 30us --sizes {size} --json"
            predicted = json.loads(subprocess.check_output([DPUCOLL, "plan", collective, *cluster.split()]))
            report.show(f"{case}: plan's error %", 100 * predicted["time_us"] / ours(case)["time_us"] - 100)
