"""Builds the image, and puts compose/compose.yaml through its paces under Docker or Podman.

It needs only Python's standard library. It runs a project of its own, and removes it at the end.
"""

import argparse
import json
import os
import re
import shlex
import subprocess
import tempfile
import time
import urllib.parse
import urllib.request
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

FOLDER = Path(__file__).resolve().parent.parent / "compose"
ROLES = ("router", "prefill", "decode")
# Every prompt crosses the network, and in float32 a resumed answer is the same.
SETTINGS = {"KVRELAY_DISAGGREGATE": "always", "KVRELAY_DTYPE": "float32", "KVRELAY_API_KEY": ""}
PORTS = {"HTTP_PORT": "18000", "GRPC_PORT": "18001", "PROMETHEUS_PORT": "19090"}
ROUTER = f"http://127.0.0.1:{PORTS['HTTP_PORT']}"
PROMETHEUS = f"http://127.0.0.1:{PORTS['PROMETHEUS_PORT']}"

direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Project:
    def __init__(self, engine: str, compose: list[str]) -> None:
        self._engine = engine
        self._compose = [*compose, "--project-name=kvrelay-check", "--progress=quiet"]

    def compose(self, *words: str) -> str:
        environment = os.environ | PORTS | {"PUBLISH_HOST": "127.0.0.1"}
        return subprocess.check_output([*self._compose, *words], env=environment, text=True)

    def engine(self, *words: str) -> str:
        return subprocess.check_output([self._engine, *words], text=True)

    def containers(self, *services: str) -> list[dict[str, Any]]:
        names = self.compose("ps", "--all", "--quiet", *services).split()
        return list(json.loads(self.engine("inspect", *names)))


def require(holds: object, what: str) -> None:
    if not holds:
        raise SystemExit(f"FAILED: {what}")
    print(f"ok: {what}", flush=True)


def eventually(condition: Callable[[], object], what: str, seconds: float = 60) -> None:
    def holds() -> object:
        try:
            return condition()
        except OSError:
            return False

    deadline = time.monotonic() + seconds
    while not (result := holds()) and time.monotonic() < deadline:
        time.sleep(1)
    require(result, what)


def get(url: str) -> Any:
    with direct.open(url, timeout=10) as reply:
        return json.load(reply)


def ready_nodes() -> list[dict[str, Any]]:
    return [node for node in get(f"{ROUTER}/mesh")["nodes"] if node["state"] == "ready"]


def tell_a_story(midway: Callable[[str], object] = lambda decode: None) -> tuple[str, str]:
    """Returns the text and the prefill node. `midway` gets the decode node's address."""
    prompt = "Tell a long story about a lighthouse. " * 20
    body = {"prompt": prompt, "max_tokens": 400, "temperature": 0, "ignore_eos": True}
    content = json.dumps(body | {"stream": True, "cache_salt": str(time.time())}).encode()
    events = []
    with direct.open(f"{ROUTER}/v1/completions", content, timeout=120) as reply:
        for line in reply:
            if line.startswith(b"data: "):
                events.append(line[6:].strip())
                if len(events) == 5:
                    midway(reply.headers["x-kvrelay-decode"])
    require(events[-1] == b"[DONE]", "a stream comes whole")
    text = "".join(json.loads(event)["choices"][0]["text"] for event in events[:-1])
    return text, reply.headers["x-kvrelay-prefill"]


def check_start(project: Project, prefills: int, decodes: int, *more: str) -> None:
    scale = f"--scale=prefill={prefills}", f"--scale=decode={decodes}"
    # Podman 4.3 misreports a container's network, and Compose would then replace all that run.
    project.compose("up", "--detach", "--no-recreate", *scale, *ROLES, *more)
    wanted = Counter(prefill=prefills, decode=decodes)
    eventually(
        lambda: Counter(node["role"] for node in ready_nodes()) == wanted,
        f"{prefills} prefill and {decodes} decode nodes are ready",
        seconds=1200,
    )
    script = "sort -u /sys/devices/system/cpu/cpu*/topology/thread_siblings_list"
    cores = len(project.compose("exec", "-T", "decode", "sh", "-c", script).splitlines())
    eventually(
        lambda: cores_are_divided(cores), f"their pins are disjoint while {cores} cores last"
    )
    print("   ", ", ".join(f"{node['role']} on {node['cpus']}" for node in ready_nodes()))

    script = "cat /run/kvrelay/claims/memory/*.json"
    lines = project.compose("exec", "-T", "decode", "sh", "-c", script).splitlines()
    claims = [json.loads(line) for line in lines]
    share = sum(claim["kv_bytes"] for claim in claims) / claims[0]["host_free_bytes"]
    require(len(claims) == wanted.total() and share < 1, f"they claim {share:.0%} of free memory")


def cores_are_divided(cores: int) -> bool:
    pins = []
    for node in ready_nodes():
        runs = [run.split("-") for run in node["cpus"].split(",")]
        pins.append({cpu for run in runs for cpu in range(int(run[0]), int(run[-1]) + 1)})
    used, shares = len(set().union(*pins)), sum(map(len, pins))
    return shares == used if len(pins) <= cores else (shares, used) == (len(pins), cores)


def check_containers(project: Project) -> None:
    for role in ROLES:
        [container] = project.containers(role)
        user = project.engine("exec", container["Id"], "id", "-u").strip()
        require(user != "0", f"{role} does not run as root")
        project.engine("exec", container["Id"], *container["Config"]["Healthcheck"]["Test"][1:])
        published = bool(container["HostConfig"]["PortBindings"])
        require(published == (role == "router"), f"{role} is healthy, and published: {published}")


def check_kill(project: Project, expected: str) -> None:
    by_host = {
        network["IPAddress"]: container["Id"]
        for container in project.containers("decode")
        for network in container["NetworkSettings"]["Networks"].values()
    }
    text, _ = tell_a_story(lambda decode: project.engine("kill", by_host[decode.split(":")[0]]))
    with direct.open(f"{ROUTER}/metrics") as reply:
        resumed = re.search(rb'kvrelay_resumptions_total{cause="failed"} [1-9]', reply.read())
    require(resumed, "its decode container was killed in mid-stream")
    require(text == expected, "and the text is that of an undisturbed run")


def check_dashboard() -> None:
    def values(query: str) -> list[str]:
        asked = urllib.parse.urlencode({"query": query.replace("$__rate_interval", "5m")})
        series = get(f"{PROMETHEUS}/api/v1/query?{asked}")["data"]["result"]
        return [each["value"][1] for each in series if each["value"][1] != "NaN"]

    eventually(lambda: values("sum(up)") == [str(len(ready_nodes()) + 1)], "all are scraped")
    tell_a_story()
    for panel in json.loads((FOLDER / "monitoring/dashboard.json").read_text())["panels"]:
        queries = [target["expr"] for target in panel["targets"]]
        eventually(lambda: all(map(values, queries)), f"data for: {panel['title']}")  # noqa: B023


def check_stop(project: Project) -> None:
    running = [c["Id"] for c in project.containers(*ROLES) if c["State"]["Running"]]
    project.compose("stop")
    states = [container["State"] for container in json.loads(project.engine("inspect", *running))]
    require(all(state["ExitCode"] == 0 for state in states), "each drains, and exits with 0")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", default="docker", help="docker or podman")
    parser.add_argument("--compose", help="the Compose command. Default: ENGINE compose")
    parser.add_argument("--file", action="append", default=[], help="a further Compose file")
    parser.add_argument("--monitoring", action="store_true", help="try the dashboard's queries")
    args = parser.parse_args()

    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as override:
        roles = {role: {"environment": SETTINGS} for role in ROLES}
        json.dump({"services": roles}, override)
        override.flush()
        own = ["compose.yaml", *(["monitoring.yaml"] if args.monitoring else [])]
        files = [*(FOLDER / name for name in own), override.name, *args.file]
        command = shlex.split(args.compose or f"{args.engine} compose")
        project = Project(args.engine, [*command, *(f"--file={file}" for file in files)])
        try:
            print("Building the image. The first time takes some minutes.", flush=True)
            project.compose("build")
            check_start(project, 1, 1)
            check_containers(project)
            expected, prefill = tell_a_story()
            require(prefill != "local", f"its KV came from {prefill}")
            check_start(project, 2, 3, *(["prometheus"] if args.monitoring else []))
            if args.monitoring:
                check_dashboard()
            check_kill(project, expected)
            check_stop(project)
        except (SystemExit, Exception):
            print(project.compose("logs", "--tail=30"))
            raise
        finally:
            project.compose("down", "--volumes")


if __name__ == "__main__":
    main()
