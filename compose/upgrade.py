"""Replaces a running mesh's containers one at a time, with what the Compose files now describe.

Build the image first, and give this the Compose command that you start the mesh with:

    python3 upgrade.py docker compose -f compose.yaml -f balancer.yaml

It needs only Python's standard library. See docs/upgrading.md.
"""

import argparse
import json
import subprocess
import sys
import time
from dataclasses import dataclass
from typing import Any

ROLES = ("prefill", "decode", "router")  # in the order of their replacement
DISCOVERY_SECONDS = 5  # for every router to find a new node, and the balancer a new router

Json = dict[str, Any]


@dataclass(frozen=True)
class Mesh:
    engine: str
    compose: list[str]

    def services(self) -> dict[str, Json]:
        """Returns the services that run a role, in the order of ROLES."""
        services = json.loads(output(*self.compose, "config", "--format=json"))["services"]
        return {
            name: service
            for role in ROLES
            for name, service in services.items()
            if (service.get("command") or [""])[0] == role
        }

    def containers(self, service: str) -> list[str]:
        return output(*self.compose, "ps", "--all", "--quiet", service).split()

    def add(self, service: str) -> None:
        """Starts one more container, and waits until it serves. Removes it if it fails."""
        others = self.containers(service)
        scale = f"--scale={service}={len(others) + 1}"
        try:
            output(*self.compose, "up", "--detach", "--no-deps", "--no-recreate", scale, service)
            [new] = set(self.containers(service)) - set(others)
            self._wait_until_healthy(new)
        except BaseException:
            for container in set(self.containers(service)) - set(others):
                subprocess.run([self.engine, "logs", "--tail=20", container], check=False)
                self.remove(container)
            raise
        time.sleep(DISCOVERY_SECONDS)

    def remove(self, container: str) -> None:
        """Lets the container drain, for as long as its stop_grace_period."""
        output(self.engine, "stop", container)
        output(self.engine, "rm", container)

    def _wait_until_healthy(self, container: str) -> None:
        """Runs the health check itself, since not every engine does."""
        while True:
            [details] = json.loads(output(self.engine, "inspect", container))
            if details["RestartCount"] or not details["State"]["Running"]:
                raise SystemExit("The new container has failed, so the upgrade stops here.")
            check = [self.engine, "exec", container, *details["Config"]["Healthcheck"]["Test"][1:]]
            if subprocess.run(check, capture_output=True).returncode == 0:
                return
            time.sleep(2)


def output(*command: str) -> str:
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"`{' '.join(command)}` failed: {done.stderr}")
    return done.stdout


def held_alone(service: Json) -> str:
    """Names what a container of the service holds and a second could not share, if anything."""
    if service.get("ports") or service.get("network_mode") == "host":
        return "a port of the host"
    reserved = service.get("deploy", {}).get("resources", {}).get("reservations", {})
    return "a GPU" if service.get("devices") or reserved.get("devices") else ""


def upgrade(mesh: Mesh, stop_first: bool) -> None:
    services = mesh.services()
    old = [(name, container) for name in services for container in mesh.containers(name)]
    if not old:
        raise SystemExit("That Compose command finds no container of a mesh.")
    for number, (name, container) in enumerate(old, 1):
        held = held_alone(services[name])
        remark = f" It holds {held}, so it stops first." if held else ""
        print(f"{number}/{len(old)}: Replacing {name} {container[:12]}.{remark}", flush=True)
        if held or stop_first:
            mesh.remove(container)
            mesh.add(name)
        else:
            mesh.add(name)
            mesh.remove(container)
    print("All are replaced.")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--engine", default="docker", help="docker or podman")
    parser.add_argument(
        "--stop-first", action="store_true", help="for a host with no memory for one more node"
    )
    parser.add_argument("compose", nargs=argparse.REMAINDER, help="default: ENGINE compose")
    args = parser.parse_args()
    try:
        upgrade(Mesh(args.engine, args.compose or [args.engine, "compose"]), args.stop_first)
    except FileNotFoundError as error:
        sys.exit(f"There is no program {error.filename}.")


if __name__ == "__main__":
    main()
