"""Writes the dashboards with Grafana's own SDK (pip install grafana-foundation-sdk): generate.py [FOLDER]."""

import re
import sys
from pathlib import Path
from typing import Any, NamedTuple

from grafana_foundation_sdk.builders import dashboard, prometheus, stat, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models.dashboard import DataSourceRef, VariableRefresh

SOURCE = DataSourceRef(type_val="prometheus", uid="${datasource}")


class Panel(NamedTuple):
    title: str
    unit: str
    query: str
    description: str = ""


def series(name: str) -> str:
    return f'dpucoll_{name}{{instance=~"$instance"}}'


def rate(name: str, by: str = "instance") -> str:
    return f"sum by ({by}) (rate({series(name)}[$__rate_interval]))"


def gauge(name: str, by: str = "instance") -> str:
    return f"max by ({by}) ({series(name)})"


def slowest(name: str, by: str) -> str:
    return f"histogram_quantile(0.99, {rate(name + '_bucket', by + ', le')})"


WAIT = f"{rate('straggler_wait_seconds_sum')} / {rate('straggler_wait_seconds_count')}"
JOB = "instance, id, user, name"
UP = 'up{job="dpucoll", instance=~"$instance"}'
ERRORS = Panel("Errors", "ops", rate("errors_total", "cause"), "The agent's journal names the team and the rank.")
OLDEST = Panel(
    "Oldest operation",
    "s",
    gauge("oldest_operation_seconds"),
    "If it climbs, a job is stuck: run dpucoll why there.",
)
ENGINE = Panel("Engine use", "percentunit", rate("engine_busy_seconds_total"), "Near 100%, the agent is the limit.")
SENT = Panel(
    "Sent to other agents", "Bps", rate("fabric_sent_bytes_total"), "Near the link's rate, the network is the limit."
)
QUOTAS = Panel("Quota use", "percentunit", gauge("quota_usage_ratio", "quota"))
PHASES = Panel(
    "Time by phase",
    "short",
    rate("operation_phase_seconds_total", "phase"),
    "Waits are late ranks; transfer is the data moving.",
)
QUEUE = Panel("Operations in flight", "short", gauge("operations_in_flight"))

# Each has a title, a row of single figures, and graphs.
DASHBOARDS = {
    "fleet": (
        "dpucoll: fleet",
        [
            Panel("Agents up", "short", f"sum({UP})"),
            Panel("Agents down", "short", f"sum(1 - {UP})"),
            Panel("Sessions", "short", f"sum({series('sessions')})"),
            Panel("Versions", "short", f"count by (version) ({series('build_info')})"),
        ],
        [
            Panel("Operations", "ops", rate("operations_total")),
            Panel("Bytes in operations", "Bps", rate("operation_bytes_total")),
            SENT, ENGINE, OLDEST, ERRORS, QUOTAS,
            Panel("Teams", "short", gauge("teams")),
        ],
    ),
    "agent": (
        "dpucoll: one agent",
        [Panel(name.capitalize(), "short", gauge(name)) for name in ("sessions", "teams", "peers")] + [OLDEST],
        [
            Panel("Operations", "ops", rate("operations_total", "collective, algorithm")),
            Panel("Bytes in operations", "Bps", rate("operation_bytes_total", "collective, algorithm")),
            Panel("Duration, 99th percentile", "s", slowest("operation_duration_seconds", "collective, algorithm")),
            PHASES, SENT,
            Panel("Received from other agents", "Bps", rate("fabric_received_bytes_total")),
            ENGINE, QUEUE,
            Panel("Registered memory", "bytes", gauge("registered_bytes")),
            Panel("Staging memory", "bytes", gauge("staging_bytes")),
            Panel("RDMA work requests", "ops", rate("rdma_work_requests_total", "link")),
            QUOTAS, ERRORS,
        ],
    ),
    "jobs": (
        "dpucoll: jobs",
        [Panel("Jobs running", "short", f"count({series('job_operations_total')})")],
        [
            Panel("Bytes in operations", "Bps", rate("job_bytes_total", JOB), "Names are hidden unless show_all_jobs is set."),
            Panel("Operations", "ops", rate("job_operations_total", JOB)),
            Panel("Agent CPU", "percentunit", rate("job_cpu_seconds_total", JOB)),
            Panel("Time exposed", "percentunit", rate("job_exposed_seconds_total", JOB), "In which a rank only waited."),
            Panel("Time hidden so far", "s", gauge("job_hidden_seconds", JOB), "In which operations ran beside the rank's own work."),
            Panel("The rank that the others wait for", "short", gauge("job_slowest_rank", JOB)),
        ],
    ),
    "slow-job": (
        "dpucoll: why is my job slow or stuck",
        [],
        [
            Panel("The rank that holds a job up now", "s", gauge("job_holding_up_seconds", f"{JOB}, rank"), "It is the root that dpucoll why names."),
            Panel("The rank that has been waited for the longest", "short", gauge("job_slowest_rank", JOB), "It is the job's rank, as dpucoll why names it while nothing is stuck."),
            OLDEST, ERRORS,
            Panel("Mean wait for the last rank", "s", WAIT, "Everyone waits for the straggler, so its node is the one that waits least."),
            Panel("Wait for the last rank, 99th percentile", "s", slowest("straggler_wait_seconds", "collective")),
            PHASES,
            Panel("Duration once all have posted, 99th percentile", "s", slowest("operation_duration_seconds", "instance")),
            SENT, ENGINE, QUEUE, QUOTAS,
        ],
    ),
}  # fmt: skip


def drawn(builder: Any, panel: Panel) -> Any:
    grouping = re.search(r"by \((.*?)(, le)?\)", panel.query)
    legend = " ".join(f"{{{{{label}}}}}" for label in grouping[1].split(", ")) if grouping else panel.title
    query = prometheus.Dataquery().ref_id("A").expr(panel.query).legend_format(legend)
    return (
        builder.title(panel.title)
        .description(panel.description)
        .unit(panel.unit)
        .min(0)
        .datasource(SOURCE)
        .with_target(query)
    )


def main(folder: Path) -> None:
    for name, (title, figures, graphs) in DASHBOARDS.items():
        is_of_many = name != "agent"
        instances = (
            dashboard.QueryVariable("instance").datasource(SOURCE).query('label_values(up{job="dpucoll"}, instance)')
        )
        board = dashboard.Dashboard(title).uid(f"dpucoll-{name}").tags(["dpucoll"]).refresh("30s").time("now-1h", "now")
        board.link(dashboard.DashboardLink("dpucoll").type("dashboards").tags(["dpucoll"]).keep_time(True))  # type: ignore[arg-type]
        board.with_variable(dashboard.DatasourceVariable("datasource").type("prometheus"))
        board.with_variable(
            instances.refresh(VariableRefresh.ON_TIME_RANGE_CHANGED).multi(is_of_many).include_all(is_of_many)
        )
        for panel in figures:
            board.with_panel(drawn(stat.Panel().span(24 // len(figures)).height(4), panel))
        for panel in graphs:
            board.with_panel(drawn(timeseries.Panel().span(12).height(8), panel))
        (folder / f"{name}.json").write_text(JSONEncoder(sort_keys=True, indent=1).encode(board.build()) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parent)
