"""Races contenders, prints their figures, and keeps the score against the targets."""

import os
import re
import statistics
from dataclasses import dataclass, field
from pathlib import Path

from .contenders import PEERS, Case, Contender, Figures, ours

LIMIT = "one-pass loop"
COLUMNS = [
    "time_us",
    "p99_us",
    "host_cpu_us",
    "agent_cpu_us",
    "overlap_pct",
    "total_us",
    "collectives_us",
    "reduction_wait_us",
    "broadcast_wait_us",
]


@dataclass
class Race:
    own: Figures
    others: dict[str, Figures]
    limit: Figures | None

    def best(self, figure: str) -> float:
        return min(figures[figure] for figures in self.others.values() if figure in figures)

    def gain(self, figure: str = "time_us") -> float:
        """How many times less than the best of the others."""
        return self.best(figure) / self.own[figure]


@dataclass
class Report:
    rounds: int
    verdicts: list[tuple[str, str, str, str]] = field(default_factory=list)

    def race(self, case: Case, own: Contender = ours, others: dict[str, Contender] = PEERS, title: str = "") -> Race:
        """Each round runs every contender once, so that noise falls on all alike."""
        samples: dict[str, list[Figures]] = {}
        for _ in range(self.rounds):
            for name, contender in {"dpucoll": own, **others}.items():
                if figures := contender(case):
                    samples.setdefault(name, []).append(figures)
        medians = {
            name: {figure: statistics.median(run[figure] for run in runs) for figure in runs[0]}
            for name, runs in samples.items()
        }
        columns = [
            column for column in COLUMNS if column in medians["dpucoll"] and (column != "total_us" or case.steps)
        ]
        print(f"\n{title or case}\n{'':14}" + "".join(f"{column:>18}" for column in columns))
        for name, row in medians.items():
            cells = (f"{row[column]:18.1f}" if column in row else " " * 18 for column in columns)
            print(f"{name:14}" + "".join(cells), flush=True)
        limit = medians.pop(LIMIT, None)
        return Race(medians.pop("dpucoll"), medians, limit)

    def at_least(self, what: str, value: float, target: float) -> None:
        self.verdicts.append((what, f"{value:.2f}", f"≥ {target:g}", "met" if value >= target else "MISSED"))

    def at_most(self, what: str, value: float, target: float) -> None:
        self.verdicts.append((what, f"{value:.2f}", f"≤ {target:g}", "met" if value <= target else "MISSED"))

    def show(self, what: str, value: float) -> None:
        self.verdicts.append((what, f"{value:.2f}", "", ""))

    def conclude(self) -> bool:
        processor = re.findall(r"(?:model name|cpu family|model|CPU part)\s*: (.*)", Path("/proc/cpuinfo").read_text())
        cores = len(os.sched_getaffinity(0))
        print(f"\nAgent on host cores: {cores} of {', '.join(dict.fromkeys(processor))}.")
        print("\n| Case | Measured | Target | |\n|---|---|---|---|")
        for verdict in self.verdicts:
            print(f"| {' | '.join(verdict)} |")
        return all(verdict[-1] != "MISSED" for verdict in self.verdicts)
