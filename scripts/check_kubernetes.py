"""Deploys compose/kubernetes on a cluster, and checks it under load.

It needs kubectl, Python's standard library, and an image that the cluster can pull. It works in a
new namespace at the `restricted` Pod Security level, and deletes that at the end.
"""

import argparse
import shutil
import subprocess
import time

from deployment.checking import Client, eventually, new_document, require, under_load
from deployment.kubernetes.cores import check_cores, check_quota
from deployment.kubernetes.manifests import component, deploy
from deployment.kubernetes.namespace import (
    MESH,
    NODES,
    PREFILL,
    ROLLOUT_SECONDS,
    TIMEOUT,
    Namespace,
)
from deployment.kubernetes.prefill import LONG_PROMPT_SECONDS, host_of, long_prompt, prefill_nodes
from deployment.kubernetes.relay import through_the_service

SCALE_UP_SECONDS = 15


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
