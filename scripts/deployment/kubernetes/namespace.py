"""A namespace of the check's own, and what it asks kubectl about it."""

import json
import secrets
import subprocess

from deployment.checking import Json

MESH = "app.kubernetes.io/name=kvrelay"
NODES = "app.kubernetes.io/component in (prefill, decode, encoder)"
PREFILL = "deployment/kvrelay-prefill"
ROLLOUT_SECONDS = 1200
TIMEOUT = f"--timeout={ROLLOUT_SECONDS}s"


class Namespace:
    def __init__(self, kubectl: list[str]) -> None:
        self.name = f"kvrelay-check-{secrets.token_hex(3)}"
        self.command = [*kubectl, f"--namespace={self.name}"]

    def kubectl(self, *words: str, stdin: Json | None = None) -> str:
        text = json.dumps(stdin) if stdin else ""
        done = subprocess.run(
            [*self.command, *words], input=text, stdout=subprocess.PIPE, text=True
        )
        if done.returncode:  # kubectl has said why
            raise SystemExit(f"FAILED: kubectl {' '.join(words[:3])}")
        return done.stdout

    def create(self) -> None:
        labels = {
            f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")
        }
        metadata = {"name": self.name, "labels": labels}
        namespace = {"apiVersion": "v1", "kind": "Namespace", "metadata": metadata}
        self.kubectl("create", "--filename=-", stdin=namespace)

    def pods(self, selector: str) -> list[Json]:
        """Returns the pods that are not being deleted."""
        found = json.loads(self.kubectl("get", "pods", f"--selector={selector}", "--output=json"))
        return [pod for pod in found["items"] if "deletionTimestamp" not in pod["metadata"]]

    def ready_pods(self, component: str) -> dict[str, Json]:
        """Returns them by their IP address."""
        return {
            pod["status"]["podIP"]: pod
            for pod in self.pods(f"app.kubernetes.io/component={component}")
            if any(each["ready"] for each in pod["status"].get("containerStatuses", []))
        }

    def shell(self, pod: Json, script: str) -> str:
        return self.kubectl("exec", pod["metadata"]["name"], "--", "sh", "-c", script)

    def wait_for_rollouts(self) -> None:
        self.kubectl("rollout", "status", "deployments", TIMEOUT)

    def wait_until_gone(self, pods: list[Json]) -> None:
        names = [f"pod/{pod['metadata']['name']}" for pod in pods]
        self.kubectl("wait", "--for=delete", *names, TIMEOUT)

    def print_state(self) -> None:
        for words in (
            ["get", "pods", "--output=wide"],
            ["get", "events", "--field-selector=type=Warning"],
            ["logs", f"--selector={MESH}", "--prefix", "--tail=15"],
        ):
            subprocess.run([*self.command, *words], check=False)
