"""The alert rules and the dashboard. scripts/check_compose.py tries both on a live mesh."""

import json
import shutil
import subprocess

import pytest
import yaml

from tests.support.paths import ROOT

FOLDER = ROOT / "compose/monitoring"

needs_promtool = pytest.mark.skipif(not shutil.which("promtool"), reason="It needs promtool.")


def read(name):
    return yaml.safe_load((FOLDER / name).read_text())


def promtool(*words):
    done = subprocess.run(["promtool", *words], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_every_alert_has_a_case_in_which_it_fires_and_a_row_in_the_docs():
    alerts = {rule["alert"] for group in read("alerts.yaml")["groups"] for rule in group["rules"]}
    cases = [case for test in read("alerts_test.yaml")["tests"] for case in test["alert_rule_test"]]
    assert {case["alertname"] for case in cases if case.get("exp_alerts")} == alerts
    docs = (ROOT / "docs/monitoring.md").read_text()
    assert [alert for alert in alerts if f"| `{alert}` |" not in docs] == []


@needs_promtool
def test_each_alert_fires_for_its_fault_alone():
    promtool("test", "rules", FOLDER / "alerts_test.yaml")


@needs_promtool
def test_prometheus_accepts_its_config():
    promtool("check", "config", FOLDER / "prometheus.yaml")


@needs_promtool
def test_every_query_of_the_dashboard_is_valid(tmp_path):
    text = (FOLDER / "dashboard.json").read_text().replace("$__rate_interval", "1m")
    targets = [each for panel in json.loads(text)["panels"] for each in panel.get("targets", ())]
    rules = [{"record": f"query{i}", "expr": target["expr"]} for i, target in enumerate(targets)]
    assert rules
    path = tmp_path / "rules.yaml"
    path.write_text(json.dumps({"groups": [{"name": "dashboard", "rules": rules}]}))
    promtool("check", "rules", path)
