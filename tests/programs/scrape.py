"""scrape.py FOLDER: in the lab, has Prometheus scrape two busy agents, and asks it every dashboard's queries."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

from lines import say

ROOT = Path(__file__).parents[2]
TOOLS = Path(os.environ["DPUCOLL_CACHE"], "prometheus/usr/bin")
folder = Path(sys.argv[1])


def get(address):
    return build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{address}").read()


def is_ready(port):
    try:
        get(f"{port}/readyz")
    except OSError:
        return False
    return True


def has_data(query):
    query = query.replace("$instance", ".*").replace("$__rate_interval", "10s")
    try:
        results = json.loads(get("9090/api/v1/query?" + urlencode({"query": query})))["data"]["result"]
    except OSError:
        return False
    return bool(results) and all(result["value"][1] != "NaN" for result in results)


shutil.copytree(ROOT / "deploy/prometheus", folder, dirs_exist_ok=True)
settings = folder / "prometheus.yml"
settings.write_text(settings.read_text().replace("15s", "1s"))
(folder / "agents.yml").write_text('- targets: ["127.0.0.1:9460", "127.0.0.1:9461"]')
(folder / "host.toml").write_text(f'agents = ["{folder}/0", "{folder}/1"]')
for node in range(2):
    own = {"HOST": f"{folder}/{node}", "FABRIC": "127.0.0.1:0", "HTTP": f"127.0.0.1:946{node}"}
    subprocess.Popen(
        [ROOT / "target/release/dpucoll-agent"], env={f"DPUCOLL_{key}__LISTEN": value for key, value in own.items()}
    )
options = (
    f"--config.file={settings} --storage.tsdb.path={folder}/data --web.listen-address=127.0.0.1:9090 --log.level=warn"
)
subprocess.Popen([TOOLS / "prometheus", *options.split()])

boards = [json.loads(path.read_text()) for path in (ROOT / "dashboards").glob("*.json")]
queries = {target["expr"] for board in boards for panel in board["panels"] for target in panel["targets"]}
unanswered, deadline = (
    {*queries, "count(dpucoll_operations_total and on(instance) up == 1) > 3"},
    time.monotonic() + 120,
)
while not (is_ready(9460) and is_ready(9461)):
    assert time.monotonic() < deadline
    time.sleep(0.05)
stuck = "import dpucoll, time; team = dpucoll.Session().world(); team.rank or team.barrier().wait(); time.sleep(999)"
for ranks, job in ("2", [ROOT / "target/release/test-rank", "repeat", "1000000"]), ("4", [sys.executable, "-c", stuck]):
    subprocess.Popen(
        [ROOT / "target/release/dpucoll", "run", "-n", ranks, *job], env={"DPUCOLL_HOST_CONFIG": folder / "host.toml"}
    )
while unanswered and time.monotonic() < deadline:
    time.sleep(0.2)
    load = "perf allreduce -n 4 --sizes 8,1M --iterations 20".split()
    subprocess.run(
        [ROOT / "target/release/dpucoll", *load],
        env={"DPUCOLL_HOST_CONFIG": folder / "host.toml"},
        stdout=subprocess.DEVNULL,
    )
    unanswered = {query for query in unanswered if not has_data(query)}
assert not unanswered, unanswered
subprocess.run([TOOLS / "promtool", "check", "metrics"], input=get("9460/metrics"), check=True)
say(f"{len(queries)} queries returned data")
