"""Five collectives from 8 B to 256 MiB beside every peer, drawn as target/sweep.png."""

from harness.lab import ROOT
from matplotlib.figure import Figure

from .contenders import MIB, MPICH_THREAD, PEERS, Case, one_pass, probe
from .report import LIMIT, Race, Report

SIZES = [8, 1024, 64 << 10, MIB, 4 * MIB, 16 * MIB, 64 * MIB, 256 * MIB]
OTHERS = PEERS | {MPICH_THREAD.name: probe(MPICH_THREAD, most_iterations=9), LIMIT: one_pass}
ROWS = {"time_us": "time, µs", "host_cpu_us": "host CPU, µs", "overlap_pct": "overlap, %"}
COLUMNS = {
    name: [Case(name, size) for size in SIZES]
    for name in ("allreduce", "allgather", "reduce-scatter", "broadcast", "alltoall")
}
COLUMNS["allreduce, 2 nodes at 2 Gbit/s"] = [Case(size=size, nodes=2, mbit=2000) for size in SIZES[:-2]]


def sweep(report: Report) -> None:
    once = Report(1)
    races = {case: once.race(case, others=OTHERS) for cases in COLUMNS.values() for case in cases}
    for title, cases in COLUMNS.items():
        gains = {case.size: races[case].gain() for case in cases}
        print(f"{title}: speed-up by size:", ", ".join(f"{gain:.2f}" for gain in gains.values()))
        if cases[0].nodes == 1:
            report.at_least(
                f"{title}, 1 to 256 MiB: least speed-up", min(gain for size, gain in gains.items() if size >= MIB), 1
            )
    draw(races).savefig(ROOT / "target/sweep.png", dpi=80)


def draw(races: dict[Case, Race]) -> Figure:
    figure = Figure((19, 9), layout="constrained")
    figure.suptitle("f32, 2 ranks, library buffers, agent on host cores")
    styles = {name: {"color": f"C{index}", "linewidth": 1} for index, name in enumerate(OTHERS)}
    styles |= {
        "dpucoll": {"color": "black", "linewidth": 2.5, "marker": "o"},
        LIMIT: {"color": "grey", "linestyle": "--"},
    }
    for plots, (name, label) in zip(figure.subplots(len(ROWS), len(COLUMNS), sharex="col"), ROWS.items(), strict=True):
        for plot, (title, cases) in zip(plots, COLUMNS.items(), strict=True):
            for contender, style in styles.items():
                rows = {
                    case.size: {"dpucoll": races[case].own, LIMIT: races[case].limit, **races[case].others}.get(
                        contender
                    )
                    for case in cases
                }
                points = {size: row[name] for size, row in rows.items() if row and name in row}
                plot.plot(
                    list(points),
                    list(points.values()),
                    label="limit: one pass, or the wire" if contender == LIMIT else contender,
                    **style,
                )
            if name == "time_us" and cases[0].mbit:
                plot.plot([case.size for case in cases[2:]], [case.wire_us for case in cases[2:]], **styles[LIMIT])
            plot.set(
                xscale="log", yscale="linear" if name == "overlap_pct" else "log", title=title * (name == "time_us")
            )
            plot.set_xticks([8, 1024, MIB, 256 * MIB], ["8 B", "1 KiB", "1 MiB", "256 MiB"])
            plot.grid(alpha=0.3)
        plots[0].set_ylabel(label)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=len(styles))
    return figure
