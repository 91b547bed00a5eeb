"""Deploys compose/kubernetes on a cluster, and checks it under load.

It needs kubectl, Python's standard library, and an image that the cluster can pull. It works in a
new namespace at the `restricted` Pod Security level, and deletes that at the end.
"""

import argparse
import json
import os
import re
import secrets
import shutil
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from checking import Client, Json, eventually, new_document, require, under_load

MANIFESTS = Path(__file__).resolve().parent.parent / "compose/kubernetes"
MESH = "app.kubernetes.io/name=kvrelay"
NODES = "app.kubernetes.io/component in (prefill, decode, encoder)"
PREFILL = "deployment/kvrelay-prefill"
ROLLOUT_SECONDS = 1200
TIMEOUT = f"--timeout={ROLLOUT_SECONDS}s"
SCALE_UP_SECONDS = 15
LONG_PROMPT_SECONDS = 3.0
SENTENCE_TOKENS = 10

# `kubectl port-forward` picks one pod and stays with it. So it goes to a pod that runs this, which
# opens each connection to the Service, as a client in the cluster does.
RELAY = """
import asyncio, contextlib, signal, sys

async def copy(reader, writer):
    with contextlib.closing(writer), contextlib.suppress(OSError):
        while data := await reader.read(65536):
            writer.write(data)
            await writer.drain()

async def relay(from_client, to_client):
    with contextlib.closing(to_client):
        from_router, to_router = await asyncio.open_connection("kvrelay", 8000)
        await asyncio.gather(copy(from_client, to_router), copy(from_router, to_client))

async def main():
    server = await asyncio.start_server(relay, "127.0.0.1", 8000)
    await server.serve_forever()

signal.signal(signal.SIGTERM, lambda *_: sys.exit())
asyncio.run(main())
"""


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


def deploy(namespace: Namespace, args: argparse.Namespace) -> None:
    """Applies the manifests, with one prefill node, to which every prompt then goes."""
    token = secrets.token_hex(32)
    namespace.kubectl(
        "create", "secret", "generic", "kvrelay", f"--from-literal=mesh-token={token}"
    )
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name).resolve()
        (folder / "kustomization.yaml").write_text(json.dumps(kustomization(args, folder)))
        namespace.kubectl("apply", f"--kustomize={folder}")


def kustomization(args: argparse.Namespace, folder: Path) -> Json:
    settings = ["KVRELAY_DISAGGREGATE=always"]
    if args.model:
        settings.append(f"KVRELAY_MODEL={args.model}")
    sizes = {"cpu": args.cpus, "memory": args.memory}
    resizing = [
        {"op": "add", "path": f"/spec/template/spec/containers/0/resources/{kind}/{name}"}
        | {"value": str(size)}
        for kind in ("requests", "limits")
        for name, size in sizes.items()
        if size
    ]
    nodes = {"kind": "Deployment", "name": "kvrelay-(prefill|decode|embed|rerank)"}
    return {
        "resources": [os.path.relpath(MANIFESTS / "base", folder)],  # it takes no absolute path
        "components": [os.path.relpath(each, folder) for each in args.component],
        "images": [{"name": "kvrelay", "newName": args.image}],
        "replicas": [{"name": "kvrelay-prefill", "count": 1}],
        "configMapGenerator": [{"name": "kvrelay", "behavior": "merge", "literals": settings}],
        "patches": [{"target": nodes, "patch": json.dumps(resizing)}] if resizing else [],
    }


@contextmanager
def through_the_service(namespace: Namespace) -> Iterator[Client]:
    """Starts the relay, in a pod with a router's image and restrictions."""
    router = next(iter(namespace.ready_pods("router").values()))["spec"]
    container = {key: router["containers"][0][key] for key in ("name", "image", "securityContext")}
    container["command"] = ["python", "-IS", "-c", RELAY]
    container["resources"] = {"requests": {"cpu": "50m", "memory": "64Mi"}}
    spec = {key: router.get(key) for key in ("securityContext", "imagePullSecrets", "tolerations")}
    spec["containers"] = [container]
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "relay"}, "spec": spec}
    namespace.kubectl("create", "--filename=-", stdin=pod)
    namespace.kubectl("wait", "--for=condition=Ready", "pod/relay", TIMEOUT)
    eventually(lambda: is_listening(namespace, pod), "a relay to the Service has started")

    command = [*namespace.command, "port-forward", "--address=127.0.0.1", "pod/relay", ":8000"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as forward:
        try:
            assert forward.stdout
            address = re.search(r"127\.0\.0\.1:\d+", forward.stdout.readline())
            if not address:
                raise SystemExit("FAILED: kubectl cannot forward a port")
            # It writes a line for each connection, and would stall on a full pipe.
            threading.Thread(target=forward.stdout.read, daemon=True).start()
            yield Client(f"http://{address[0]}")
        finally:
            forward.terminate()


def is_listening(namespace: Namespace, pod: Json) -> bool:
    return f":{8000:X} " in namespace.shell(pod, "cat /proc/net/tcp")


def host_of(address: str) -> str:
    return address.rpartition(":")[0].strip("[]")


def prefill_nodes(client: Client) -> list[Json]:
    """Returns those of the model that chats, as one of the routers sees them."""
    nodes = client.ready_nodes()
    models = {node["model"] for node in nodes if node["role"] == "decode"}
    return [node for node in nodes if node["role"] == "prefill" and node["model"] in models]


def long_prompt(node: Json) -> tuple[str, float]:
    """Returns a prompt that takes the node a few seconds, if one fits, and its predicted time."""
    cost = node["cost"]
    for tokens in range(500, node["max_model_len"] * 3 // 4, 100):
        seconds = tokens * (cost["per_token_seconds"] + tokens * cost["per_token_squared_seconds"])
        if seconds > LONG_PROMPT_SECONDS:
            break
    return new_document(tokens // SENTENCE_TOKENS), seconds


def check_serving(namespace: Namespace, client: Client) -> None:
    pods = namespace.pods(NODES)
    eventually(lambda: len(client.ready_nodes()) == len(pods), f"a router has {len(pods)} nodes")
    answer = client.chat("What is a lighthouse for?", 24)
    prefill = host_of(answer.headers["x-kvrelay-prefill"])
    require(prefill in namespace.ready_pods("prefill"), "a chat streams through the Service")
    print(f"    {answer.text!r}")
    require("<!doctype html" in client.read("/").lower(), "the page is served")


def check_retrieval(client: Client) -> None:
    query, right, wrong = "What guides ships?", "A lighthouse guides ships.", "Bread needs yeast."
    reply = client.post("/v1/embeddings", {"input": [query, right, wrong]})
    asked, *found = (each["embedding"] for each in reply["data"])
    near, far = (sum(a * b for a, b in zip(asked, each, strict=True)) for each in found)
    require(near > far, "embeddings put the right passage nearer")
    reply = client.post("/v1/rerank", {"query": query, "documents": [wrong, right]})
    require(reply["results"][0]["index"] == 1, "the reranker puts it first")


class Thread(NamedTuple):
    ticks: int  # of CPU time
    cpus: set[int]


def parse_cpus(text: str) -> set[int]:
    runs = [run.split("-") for run in text.split(",") if run]
    return {cpu for run in runs for cpu in range(int(run[0]), int(run[-1]) + 1)}


def read_threads(namespace: Namespace, pod: Json) -> dict[str, Thread]:
    """Returns the threads of the node's process, by their id."""
    script = "for t in /proc/1/task/*; do echo $(cat $t/stat; grep Cpus_allowed_l $t/status); done"
    threads = {}
    for line in namespace.shell(pod, script).splitlines():
        if "Cpus_allowed_list" in line:  # or the thread has just ended
            fields = line.rpartition(")")[2].split()
            ticks = int(fields[11]) + int(fields[12])  # in user and in kernel mode
            threads[line.split()[0]] = Thread(ticks, parse_cpus(fields[-1]))
    return threads


def check_cores(namespace: Namespace, client: Client) -> None:
    """Asks the kernel which of the prefill pod's threads compute a prompt, and where."""
    [(ip, pod)] = namespace.ready_pods("prefill").items()
    eventually(
        lambda: [host_of(node["address"]) for node in prefill_nodes(client)] == [ip],
        f"the one prefill node is a {pod['status']['qosClass']} pod",
    )
    [node] = prefill_nodes(client)
    before = read_threads(namespace, pod)
    client.chat(long_prompt(node)[0], 4)
    after = read_threads(namespace, pod)
    ticks = {key: after[key].ticks - before.get(key, Thread(0, set())).ticks for key in after}
    computing = [after[key].cpus for key in after if ticks[key] > max(ticks.values()) / 2]

    limit = int(pod["spec"]["containers"][0]["resources"]["limits"]["cpu"])
    cpuset = namespace.shell(pod, "grep Cpus_allowed_list /proc/self/status").split()[-1]
    given = parse_cpus(cpuset)
    facts = f"with a limit of {limit} on CPUs {cpuset}, the threads that compute"
    require(0 < len(computing) <= limit, f"{facts} are {len(computing)}")
    if len(given) > limit:
        floating = not node["cpus"] and all(len(cpus) > 1 for cpus in computing)
        require(floating, "they are not pinned, since the limit is only a quota")
        return
    pins = parse_cpus(node["cpus"])
    one_each = sorted(map(sorted, computing)) == [[cpu] for cpu in sorted(pins)]
    require(one_each and pins <= given, f"each is pinned to a core of its own: {node['cpus']}")


def check_quota(namespace: Namespace, client: Client) -> None:
    """Makes the prefill pod Burstable, so that no CPU Manager gives it cores."""
    [pod] = namespace.ready_pods("prefill").values()
    # The old pod goes first, or on a small host its cores would be missing from the shared ones.
    namespace.kubectl("scale", PREFILL, "--replicas=0")
    namespace.wait_until_gone([pod])
    namespace.kubectl("set", "resources", PREFILL, "--requests=cpu=100m")
    namespace.kubectl("scale", PREFILL, "--replicas=1")
    namespace.wait_for_rollouts()
    check_cores(namespace, client)


def check_scale_up(namespace: Namespace, client: Client) -> None:
    [old] = namespace.ready_pods("prefill")

    def new_pods() -> set[str]:
        return namespace.ready_pods("prefill").keys() - {old}

    def new_pod_is_used() -> bool:
        used = {host_of(each.headers["x-kvrelay-prefill"]) for each in tally.answers}
        return bool(used & new_pods())

    with under_load(client, streams=4, max_tokens=4) as tally:
        scaled_at = time.monotonic()
        namespace.kubectl("scale", PREFILL, "--replicas=2")
        eventually(new_pods, "a second prefill pod is ready", ROLLOUT_SECONDS)
        ready_at = time.monotonic()
        eventually(new_pod_is_used, f"it is used within {SCALE_UP_SECONDS} s", SCALE_UP_SECONDS)
        used_after = time.monotonic() - ready_at
        print(f"    ready after {ready_at - scaled_at:.0f} s, and used {used_after:.0f} s later")
    tally.require_no_failure("meanwhile")


def check_chain(client: Client) -> None:
    def has_two_links() -> bool:
        answer = client.chat(long_prompt(fastest)[0], 4)
        return len(set(answer.headers.get("x-kvrelay-prefill-chain", "").split(","))) == 2

    fastest = min(prefill_nodes(client), key=lambda node: node["cost"]["per_token_seconds"])
    if long_prompt(fastest)[1] < LONG_PROMPT_SECONDS / 2:
        print("skipped: chains, since one node is quick even with this model's longest prompt")
        return
    eventually(has_two_links, "both prefill pods share a long prompt, as a chain")


def check_restart(namespace: Namespace, client: Client, embeds: bool) -> None:
    old = namespace.pods(MESH)
    with under_load(client, streams=2) as short, under_load(client, 1, max_tokens=1000) as long:
        namespace.kubectl("rollout", "restart", "deployments")
        waiting = [*namespace.command, "rollout", "status", "deployments", TIMEOUT]
        with subprocess.Popen(waiting, stdout=subprocess.DEVNULL) as rollout:
            while rollout.poll() is None:
                if embeds:
                    client.post("/v1/embeddings", {"input": "A lighthouse"})
                time.sleep(1)
        require(rollout.returncode == 0, f"a rollout has replaced all {len(old)} pods")
        namespace.wait_until_gone(old)
    short.require_no_failure("among the short ones")
    long.require_no_failure("among the long ones")


def check_store(client: Client, document: str) -> None:
    usage = client.chat(document, 4).usage
    cached, tokens = usage["prompt_tokens_details"]["cached_tokens"], usage["prompt_tokens"]
    require(cached > 0.8 * tokens, f"new pods load {cached} of an old prompt's {tokens} tokens")


def check_no_crash(namespace: Namespace) -> None:
    pods = namespace.pods(MESH)
    restarts = sum(
        each["restartCount"] for pod in pods for each in pod["status"]["containerStatuses"]
    )
    require(restarts == 0, f"{len(pods)} pods are ready, and have restarted {restarts} times")


def check_all(namespace: Namespace) -> None:
    namespace.wait_for_rollouts()
    check_no_crash(namespace)
    embeds = bool(namespace.ready_pods("encoder"))
    with through_the_service(namespace) as client:
        check_serving(namespace, client)
        if embeds:
            check_retrieval(client)
        document = new_document(50)
        client.chat(document, 4)
        check_cores(namespace, client)
        check_quota(namespace, client)
        check_scale_up(namespace, client)
        check_chain(client)
        check_restart(namespace, client, embeds)
        if "KVRELAY_KV_STORE_DIR" in namespace.kubectl("get", PREFILL, "--output=json"):
            check_store(client, document)
        check_no_crash(namespace)


def component(name: str) -> Path:
    for folder in (MANIFESTS / name, Path(name)):
        if (folder / "kustomization.yaml").is_file():
            return folder.resolve()
    raise argparse.ArgumentTypeError(f"{name} has no kustomization.yaml")


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kubeconfig", help="the cluster's file. Give this, --context or both")
    parser.add_argument("--context", help="the cluster's context")
    parser.add_argument("--image", default="kvrelay", help="its name, without the tag `cpu`")
    parser.add_argument("--model", help="the model that chats. Default: that of the manifests")
    parser.add_argument("--cpus", type=int, help="for each node. Default: those of the manifests")
    parser.add_argument("--memory", help="for each node, such as 2Gi")
    parser.add_argument(
        "--component",
        action="append",
        default=[],
        type=component,
        help="rag, kv-store, or the folder of a kustomize component of your own. May be repeated",
    )
    parser.add_argument("--keep", action="store_true", help="do not delete the namespace")
    args = parser.parse_args()
    if not shutil.which("kubectl"):
        parser.error("kubectl is not on the PATH")
    if not (args.kubeconfig or args.context):
        parser.error("name the cluster, with --kubeconfig or --context")
    return args


def main() -> None:
    args = parse_args()
    cluster = {"kubeconfig": args.kubeconfig, "context": args.context}
    kubectl = ["kubectl", *(f"--{flag}={value}" for flag, value in cluster.items() if value)]
    namespace = Namespace(kubectl)
    namespace.create()
    try:
        print(f"Deploying. To follow it: kubectl get pods -w -n {namespace.name}", flush=True)
        deploy(namespace, args)
        check_all(namespace)
    except (SystemExit, Exception, KeyboardInterrupt):
        namespace.print_state()
        raise
    finally:
        if not args.keep:
            # The pods go at once, but the empty namespace stays for half of their grace period.
            delete = [*kubectl, "delete", "namespace", namespace.name, "--wait=false"]
            subprocess.run(delete, check=True)


if __name__ == "__main__":
    main()
