"""Standing agents as a site has them: shared by jobs, encrypted, and upgraded."""

import contextlib
import json
import os
import signal
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from harness.lab import DPUCOLL

from .contenders import MIB, Case, Figures, across_nodes, figures
from .report import Report

RANK = DPUCOLL.with_name("test-rank")


class Pair:
    """Two agents on loopback."""

    def __init__(self, folder: str, settings: dict[str, str]) -> None:
        sockets = [f"{folder}/{node}.sock" for node in range(2)]
        common = {"FABRIC__LISTEN": "127.0.0.1:0", "HTTP__LISTEN": "off", "LOG__LEVEL": "error", **settings}
        self.agents = [
            subprocess.Popen(
                [f"{DPUCOLL}-agent"],
                env={f"DPUCOLL_{key}": value for key, value in {**common, "HOST__LISTEN": socket}.items()},
                process_group=0,
            )
            for socket in sockets
        ]
        while not all(map(os.path.exists, sockets)):
            time.sleep(0.01)
        Path(folder, "host.toml").write_text(f"agents = {json.dumps(sockets)}")
        self.environment = {"DPUCOLL_HOST_CONFIG": f"{folder}/host.toml"}

    def start(self, *arguments: object) -> subprocess.Popen[str]:
        command = [DPUCOLL, "run", "-n", "2", RANK, *map(str, arguments)]
        job = subprocess.Popen(command, env=self.environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        assert job.stdout
        assert "running" in job.stdout.readline()
        return job

    def perf(self, case: Case) -> Figures:
        line = f"perf allreduce -n 2 --sizes {case.size} --json".split()
        measured = json.loads(subprocess.check_output([DPUCOLL, *line], env=self.environment))
        return {name: measured[name] for name in ("time_us", "host_cpu_us", "agent_cpu_us")}


@contextlib.contextmanager
def pair(**settings: str) -> Iterator[Pair]:
    with tempfile.TemporaryDirectory() as folder:
        started = Pair(folder, settings)
        try:
            yield started
        finally:
            for agent in started.agents:
                os.killpg(agent.pid, signal.SIGKILL)
                agent.wait()


def finish(job: subprocess.Popen[str]) -> Any:
    printed = job.communicate("stop\n")[0]
    assert job.returncode == 0, printed
    return json.loads(printed.splitlines()[-1])


def place(agents: Pair, job: subprocess.Popen[str], main_core: int, job_core: int, shard_core: int) -> None:
    for agent in agents.agents:
        for thread in Path(f"/proc/{agent.pid}/task").iterdir():
            is_shard = (thread / "comm").read_text().startswith("shard")
            os.sched_setaffinity(int(thread.name), {shard_core if is_shard else main_core})
    children = "".join(path.read_text() for path in Path(f"/proc/{job.pid}/task").glob("*/children"))
    for rank in children.split():
        os.sched_setaffinity(int(rank), {job_core})


def beside_a_large_job(is_shared: bool, memory: str, is_placed: bool, _: Case) -> Figures:
    """`is_placed` gives the large job's ranks and shards a core of their own, which leaves the agents' queues alone
    to delay the small job."""
    with pair() as own, pair() as other:
        loaded = own if is_shared else other
        load = loaded.start("steady" if memory == "library" else "repeat", 8 * MIB)
        small = own.start("steady", 1)
        if is_placed:
            quiet, busy, *_rest = sorted(os.sched_getaffinity(0))
            place(loaded, load, busy, busy, busy)
            place(own, small, quiet, quiet, busy)
        time.sleep(3)
        measured: Figures = finish(small)
        load.terminate()
        load.wait()
        return measured


def fairness(report: Report) -> None:
    for memory, is_placed in ("library", False), ("heap", False), ("library", True):
        title = f"8 B beside another job's 64 MiB allreduces in {memory} memory{', a core each' * is_placed}"
        control = {"other agents": partial(beside_a_large_job, False, memory, is_placed)}
        race = report.race(Case(), partial(beside_a_large_job, True, memory, is_placed), {**control}, title)
        for figure, name in ("time_us", "median"), ("p99_us", "99th percentile"):
            report.at_most(f"{title}: times the control's {name}", 1 / race.gain(figure), 2)
    with pair(LIMITS__FABRIC_RATE_PER_USER="100MB/s") as capped:
        sent = 16 * MIB / capped.perf(Case())["time_us"]
        report.at_most("A user capped at 100 MB/s: MB/s sent", sent, 110)


def with_settings(settings: dict[str, str], case: Case) -> Figures:
    with pair(**settings) as agents:
        return agents.perf(case)


def shaped(is_on: bool, case: Case) -> Figures:
    perf = f"{DPUCOLL} perf allreduce --sizes {case.size} --iterations {case.iterations} --json"
    return figures(case, f"{across_nodes(case)} DPUCOLL_TLS={is_on} {perf}")


def tls(report: Report) -> None:
    runs = [
        (Case(size=size, nodes=2), partial(with_settings, {"TLS": "true"}), partial(with_settings, {}))
        for size in (8, 16 * MIB)
    ]
    for case, encrypted, clear in [*runs, (Case(nodes=2, mbit=2000), partial(shaped, True), partial(shaped, False))]:
        race = report.race(case, encrypted, {"in the clear": clear}, f"{case}, TLS")
        report.show(f"{case}, TLS: times the time", 1 / race.gain())
        report.show(f"{case}, TLS: times the agents' CPU", 1 / race.gain("agent_cpu_us"))


def upgrade(report: Report) -> None:
    def longest_ms() -> float:
        with pair() as agents:
            job = agents.start("steady", 1, 100_000)
            for agent in agents.agents:
                time.sleep(0.3)
                agent.send_signal(signal.SIGHUP)
            time.sleep(0.5)
            finish(agents.start("steady", 1))
            return float(finish(job)["longest_us"] / 1e3)

    pauses = [longest_ms() for _ in range(report.rounds)]
    report.show("Both agents replaced under a running job: median of the longest pauses, ms", statistics.median(pauses))
    report.at_most("Both agents replaced under a running job: longest pause, ms", max(pauses), 100)
