"""A Compose project that a check starts, apart from any mesh of the user's, and removes again."""

import argparse
import json
import os
import shlex
import subprocess
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from deployment.checking import Client, Json, eventually

ROOT = Path(__file__).resolve().parents[2]
COMPOSE = ROOT / "compose"

_PORTS = {"HTTP_PORT": "18000", "GRPC_PORT": "18001", "PROMETHEUS_PORT": "19090"}
_START_SECONDS = 1200  # with the models' download

router = Client(f"http://127.0.0.1:{_PORTS['HTTP_PORT']}")
prometheus = Client(f"http://127.0.0.1:{_PORTS['PROMETHEUS_PORT']}")


def argument_parser(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--engine", default="docker", help="docker or podman")
    parser.add_argument("--compose", help="the Compose command. Default: ENGINE compose")
    parser.add_argument("--file", action="append", default=[], help="a further Compose file")
    return parser


@dataclass(frozen=True)
class Project:
    engine_program: str
    command: list[str]  # Compose, with the files
    variables: dict[str, str] = field(default_factory=dict)  # which those files read

    @property
    def environment(self) -> dict[str, str]:
        own = {"PUBLISH_HOST": "127.0.0.1", "KVRELAY_API_KEY": ""}
        return os.environ | _PORTS | own | self.variables

    def compose(self, *words: str) -> str:
        return subprocess.check_output([*self.command, *words], env=self.environment, text=True)

    def engine(self, *words: str) -> str:
        return subprocess.check_output([self.engine_program, *words], text=True)

    def shell(self, service: str, script: str) -> str:
        """Runs the script in one of the service's containers."""
        container = self.compose("ps", "--quiet", service).split()[0]
        return self.engine("exec", container, "sh", "-c", script)

    def containers(self, *services: str) -> list[Json]:
        names = self.compose("ps", "--all", "--quiet", *services).split()
        return list(json.loads(self.engine("inspect", *names)))

    def up(self, **replicas: int) -> None:
        """Starts what is missing of these services, and waits until the router has every node."""
        scale = [f"--scale={service}={count}" for service, count in replicas.items()]
        # Podman 4.3 misreports a container's network, and Compose would then replace all that run.
        self.compose("up", "--detach", "--no-recreate", *scale, *replicas)
        commands = [each["Config"]["Cmd"] or [""] for each in self.containers()]
        wanted = Counter(role for role, *_ in commands if role in ("prefill", "decode"))
        eventually(
            lambda: Counter(node["role"] for node in router.ready_nodes()) == wanted,
            f"{wanted['prefill']} prefill and {wanted['decode']} decode nodes are ready",
            _START_SECONDS,
        )


@contextmanager
def project_of(
    args: argparse.Namespace, files: list[Path], services: Json, **variables: str
) -> Iterator[Project]:
    """Yields a project of the files, with `services` laid over them. Its volumes end with it."""
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as override:
        json.dump({"services": services}, override)
        override.flush()
        command = shlex.split(args.compose or f"{args.engine} compose")
        command += ["--project-name=kvrelay-check", "--progress=quiet"]
        command += [f"--file={file}" for file in (*files, override.name, *args.file)]
        project = Project(args.engine, command, variables)
        try:
            yield project
        except (SystemExit, Exception):
            print(project.compose("logs", "--tail=30"), end="")
            raise
        finally:
            project.compose("down", "--volumes")
