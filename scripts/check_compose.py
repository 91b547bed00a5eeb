"""Builds the image, and puts the Compose files through their paces under Docker or Podman.

It runs a project of its own, and removes it at the end. The part `rag` runs examples/rag.py, which
needs openai, numpy and pypdf. The rest needs only Python's standard library.
"""

import importlib.util
import json
import os
import re
import subprocess
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from email.message import Message

from check_monitoring import check_dashboard, values
from deployment.checking import (
    Answer,
    Json,
    eventually,
    new_document,
    parse_cpus,
    require,
    under_load,
)
from deployment.compose_project import (
    COMPOSE,
    ROOT,
    Project,
    argument_parser,
    project_of,
    prometheus,
    router,
)

ROLES = ("router", "prefill", "decode")
RAG_SERVICES = (*ROLES, "embed", "rerank")
IMAGE = "kvrelay:check"
EXAMPLE_NEEDS = ("openai", "numpy", "pypdf")


@contextmanager
def built(
    args: Namespace, files: list[str], changes: Json, settings: Json, **variables: str
) -> Iterator[Project]:
    """`changes` has a key for each service of kvrelay, and all of those get the `settings`."""
    # Every prompt crosses the network.
    common = {"image": IMAGE, "environment": {"KVRELAY_DISAGGREGATE": "always", **settings}}
    services = {name: common | change for name, change in {"secret": {}, **changes}.items()}
    with project_of(args, [COMPOSE / name for name in files], services, **variables) as project:
        print("Building the image. The first time takes some minutes.", flush=True)
        project.compose("build")
        yield project


def check_scaling(args: Namespace) -> None:
    """Scales both kinds of node, and kills one."""
    settings = {"KVRELAY_DTYPE": "float32"}  # in which a resumed answer is the same
    with built(args, ["compose.yaml"], {role: {} for role in ROLES}, settings) as project:
        project.up(prefill=1, decode=1, router=1)
        check_claims(project)
        check_containers(project, ROLES)
        prompt = new_document(20)
        undisturbed = router.chat(prompt, 200, cache_salt="undisturbed")
        prefill = undisturbed.headers["x-kvrelay-prefill"]
        require(prefill != "local", f"a stream comes whole, with its KV from {prefill}")
        project.up(prefill=2, decode=3, router=1)
        check_claims(project)
        check_kill(project, prompt, undisturbed)
        check_stop(project, ROLES)


def check_rag(args: Namespace) -> None:
    """Runs three models, the KV store, a chain and the monitoring."""
    changes: Json = {service: {} for service in RAG_SERVICES}
    # Replicas that borrow each other's cores form no chain. With a quota each has its own share,
    # as it would on a NUMA node of its own.
    changes["prefill"] = {"cpus": max(len(os.sched_getaffinity(0)) // 4, 1)}
    settings = {"KVRELAY_SPECULATIVE_CONFIG": '{"method": "ngram"}'}
    files = ["compose.yaml", "rag.yaml", "monitoring.yaml"]
    with built(args, files, changes, settings, KVRELAY_KV_STORE_DIR="/kv-store") as project:
        project.up(prefill=2, router=1)
        check_containers(project, RAG_SERVICES)
        check_page()
        check_example()
        document = new_document(250)
        check_chain(document)
        check_stop(project, RAG_SERVICES)
        project.compose("down")
        project.up(prefill=2, router=1, prometheus=1)
        check_monitoring(project, document)


def check_claims(project: Project) -> None:
    script = "sort -u /sys/devices/system/cpu/cpu*/topology/thread_siblings_list"
    cores = len(project.shell("decode", script).splitlines())
    eventually(
        lambda: cores_are_divided(cores), f"their pins are disjoint while {cores} cores last"
    )
    nodes = router.ready_nodes()
    print("   ", ", ".join(f"{node['role']} on {node['cpus']}" for node in nodes))

    lines = project.shell("decode", "cat /run/kvrelay/claims/memory/*.json").splitlines()
    claims = [json.loads(line) for line in lines]
    share = sum(claim["kv_bytes"] for claim in claims) / claims[0]["host_free_bytes"]
    require(len(claims) == len(nodes) and share < 1, f"they claim {share:.0%} of free memory")


def cores_are_divided(cores: int) -> bool:
    pins = [parse_cpus(node["cpus"]) for node in router.ready_nodes()]
    used, shares = len(set().union(*pins)), sum(map(len, pins))
    if len(pins) <= cores:
        return all(pins) and shares == used
    return (shares, used) == (len(pins), cores)


def check_containers(project: Project, services: tuple[str, ...]) -> None:
    for service in services:
        container = project.containers(service)[0]
        script = "id -u; awk '$2 == \"/\" {print $4}' /proc/mounts"
        user, root = project.engine("exec", container["Id"], "sh", "-c", script).split()
        require(user != "0" and root.startswith("ro,"), f"{service} is {user}, on a read-only root")
        project.engine("exec", container["Id"], *container["Config"]["Healthcheck"]["Test"][1:])
        published = bool(container["HostConfig"]["PortBindings"])
        is_router = service == "router"
        require(published == is_router, f"{service} is healthy, and published: {published}")


def check_kill(project: Project, prompt: str, undisturbed: Answer) -> None:
    by_host = {
        network["IPAddress"]: container["Id"]
        for container in project.containers("decode")
        for network in container["NetworkSettings"]["Networks"].values()
    }

    def kill(headers: Message) -> None:
        project.engine("kill", by_host[headers["x-kvrelay-decode"].split(":")[0]])

    answer = router.chat(prompt, undisturbed.usage["completion_tokens"], kill)
    resumed = re.search('kvrelay_resumptions_total{cause="failed"} [1-9]', router.read("/metrics"))
    require(resumed, "a stream comes whole, though its decode container is killed")
    require(answer.text == undisturbed.text, "and the text is that of an undisturbed run")


def check_stop(project: Project, services: tuple[str, ...]) -> None:
    running = [each["Id"] for each in project.containers(*services) if each["State"]["Running"]]
    project.compose("stop")
    states = [container["State"] for container in json.loads(project.engine("inspect", *running))]
    require(all(state["ExitCode"] == 0 for state in states), "each drains, and exits with 0")


def check_page() -> None:
    files = re.findall(r'<(?:script|link)\b[^>]* (?:src|href)="(?!data:)(.*?)"', router.read("/"))
    served = [router.read("/" + file.removeprefix("./").lstrip("/")) for file in files]
    require(
        served and all(served), f"the page is served, with the {len(files)} files that it names"
    )


def check_example() -> None:
    question = "What happens to a request when its decode node is lost?"
    files = [f"{ROOT}/docs/failures.md", f"{ROOT}/docs/sampling.md"]
    command = [sys.executable, f"{ROOT}/examples/rag.py", f"--url={router.url}", question, *files]
    output = subprocess.check_output(command, env=os.environ | {"no_proxy": "*"}, text=True)
    passages, _, answer = output.partition("\n\n")
    require("failures.md" in passages.splitlines()[0], "examples/rag.py finds the right file")
    require(answer.strip(), f"and answers: {answer.strip()[:60]!r}")


def check_chain(document: str) -> None:
    links = router.chat(document, 8).headers["x-kvrelay-prefill-chain"] or ""
    require(len(set(links.split(","))) == 2, f"a long prompt is chained over {links}")


def check_store(document: str) -> None:
    usage = router.chat(document, 8).usage
    cached, tokens = usage["prompt_tokens_details"]["cached_tokens"], usage["prompt_tokens"]
    require(tokens - cached <= 32, f"after down and up, {cached} of its {tokens} tokens are cached")
    eventually(
        lambda: sum(node["disk_hit_tokens"] for node in router.ready_nodes()) >= cached,
        "and they came from the store",
    )


def check_monitoring(project: Project, stored_document: str) -> None:
    processes = len(router.ready_nodes()) + 1
    eventually(lambda: values(prometheus, "sum(up)") == [processes], f"{processes} are scraped")
    check_store(stored_document)
    joined = "kvrelay_requests_running and on (role, address) kvrelay_node_info"
    eventually(lambda: len(values(prometheus, joined)) == processes - 1, "each node has a model")
    with under_load(router) as tally:
        check_example()
        eventually(lambda: len(tally.answers) >= 10, "ten chats have ended", seconds=300)
        check_dashboard(prometheus)
    tally.require_no_failure("meanwhile")

    project.shell("prometheus", "promtool test rules /etc/prometheus/kvrelay/alerts_test.yaml")
    require(
        not values(prometheus, "ALERTS{alertstate='firing'}"), "no alert fires, but in its test"
    )
    project.compose("stop", "decode")
    firing = "ALERTS{alertname='KvrelayNoDecodeNode', alertstate='firing'}"
    eventually(lambda: values(prometheus, firing), "one fires once decode stops", seconds=180)


PARTS = {"scaling": check_scaling, "rag": check_rag}


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--only", choices=PARTS, help="run one part")
    args = parser.parse_args()
    parts = [args.only] if args.only else list(PARTS)
    if "rag" in parts and not all(map(importlib.util.find_spec, EXAMPLE_NEEDS)):
        parser.error(f"examples/rag.py needs `pip install {' '.join(EXAMPLE_NEEDS)}`.")
    for part in parts:
        PARTS[part](args)


if __name__ == "__main__":
    main()
