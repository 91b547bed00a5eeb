"""The order of compose/upgrade.py's steps. scripts/check_upgrade.py runs it on a real engine."""

import json
import subprocess

import pytest

from compose import upgrade

SERVICES = {
    "balancer": {"command": ["exec nginx"]},
    "router": {"command": ["router"]},
    "decode": {"command": ["decode", "--port=7200"]},
    "embed": {"command": ["prefill", "--port=7100"]},
    "grafana": {"command": None},
}


class Engine:
    """Plays Docker and Compose, with one container for each service."""

    def __init__(self):
        self.services = dict(SERVICES)
        self.containers = [f"old-{name}" for name in SERVICES]
        self.crashing = None
        self.steps = []

    def run(self, command, **options):
        return subprocess.CompletedProcess(command, 0, self._answer(*command[1:]) or "", "")

    def _answer(self, verb, *words):
        match verb:
            case "config":
                return json.dumps({"services": self.services})
            case "ps":
                return " ".join(each for each in self.containers if each.endswith(words[-1]))
            case "inspect":
                config = {"Healthcheck": {"Test": ["CMD", "true"]}}
                restarts = int(words[0] == self.crashing)
                state = {"Running": True}
                return json.dumps([{"Config": config, "RestartCount": restarts, "State": state}])
            case "up":
                self.containers.append(f"new-{words[-1]}")
            case "exec":
                self.steps.append(f"+{words[0]}")
            case "stop":
                self.steps.append(f"-{words[0]}")
            case "rm":
                self.containers.remove(words[0])
        return None

    def upgrade(self, stop_first=False):
        upgrade.upgrade(upgrade.Mesh("docker", ["compose"]), stop_first)
        return " ".join(self.steps)


@pytest.fixture
def engine(monkeypatch):
    engine = Engine()
    monkeypatch.setattr(subprocess, "run", engine.run)
    monkeypatch.setattr(upgrade, "DISCOVERY_SECONDS", 0)
    return engine


def test_nodes_go_before_routers_and_each_only_once_its_successor_serves(engine):
    steps = "+new-embed -old-embed +new-decode -old-decode +new-router -old-router"
    assert engine.upgrade() == steps


@pytest.mark.parametrize(
    "holding",
    [
        {"ports": [{"published": "7200"}]},
        {"network_mode": "host"},
        {"devices": ["/dev/dri"]},
        {"deploy": {"resources": {"reservations": {"devices": [{"driver": "nvidia"}]}}}},
    ],
)
def test_a_container_that_holds_a_port_or_a_card_stops_first(engine, holding):
    engine.services["decode"] = SERVICES["decode"] | holding
    assert "+new-embed -old-embed -old-decode +new-decode +new-router" in engine.upgrade()


def test_a_successor_that_fails_is_removed_and_the_old_one_serves_on(engine):
    engine.crashing = "new-decode"
    with pytest.raises(SystemExit, match="has failed"):
        engine.upgrade()
    assert "new-decode" not in engine.containers
    assert {"new-embed", "old-decode", "old-router"} <= set(engine.containers)
