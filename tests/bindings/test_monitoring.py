"""Debian's Prometheus, and the rules and dashboards that we give it."""

import json
import subprocess
import sys

from harness.lab import CACHE, ROOT, Layout, in_lab, quoted

PROMTOOL = CACHE / "prometheus/usr/bin/promtool"


def test_promtool_passes_the_configuration_the_rules_and_their_tests():
    subprocess.run([PROMTOOL, "check", "config", ROOT / "deploy/prometheus/prometheus.yml"], check=True)
    subprocess.run([PROMTOOL, "test", "rules", ROOT / "tests/programs/alerts_test.yml"], check=True)


def test_every_dashboard_query_returns_data_from_two_busy_agents(tmp_path):
    assert "queries returned data" in in_lab(
        Layout(), f"{sys.executable} {quoted(ROOT / 'tests/programs/scrape.py')} {tmp_path}"
    )


def test_the_dashboards_are_what_grafanas_sdk_builds(tmp_path):
    subprocess.run([sys.executable, ROOT / "dashboards/generate.py", tmp_path], check=True)
    built, kept = (
        {path.name: path.read_text() for path in folder.glob("*.json")} for folder in (tmp_path, ROOT / "dashboards")
    )
    assert len(built) == 4
    assert built == kept


def test_every_panel_fits_grafanas_grid_and_none_overlap():
    for path in (ROOT / "dashboards").glob("*.json"):
        places = [panel["gridPos"] for panel in json.loads(path.read_text())["panels"]]
        cells = [(at["x"] + x, at["y"] + y) for at in places for x in range(at["w"]) for y in range(at["h"])]
        assert max(x for x, _ in cells) < 24, path.name
        assert len(set(cells)) == len(cells), path.name
