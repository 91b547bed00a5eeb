"""Seeded faults, one at a time, on three prefill and two decode nodes under load, with chains.

A long run is shorter on several such meshes at once, and with shorter timeouts.
"""

import argparse
import itertools
import os
import random
import statistics
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import grpc

from benchmarks.dummy_model import write_dummy
from benchmarks.lib import report
from tests.support.faults.cluster import FAULTS, Cluster, Node, cluster
from tests.support.faults.streams import Job, Stream, agree
from tests.support.models.checkpoints import save_quick_llama
from tests.support.waiting import wait_for

CLIENTS = 8  # more than the decode nodes run at once, so that some are queued
FLAGS = ["--max-model-len=2048", "--kv-cache-memory-bytes=64M", "--drain-timeout=0.5"]
JOBS = [Job(seed, (40, 300, 900)[seed % 3], 30 + 3 * seed) for seed in range(24)]
PACE_SECONDS = 0.03  # which also leaves CPU for the nodes that restart
TOKEN_SECONDS = 0.004  # that prefill nodes claim, so that all but the shortest prompts get chains


class Load:
    def __init__(self, mesh: Cluster) -> None:
        self.counts = Counter(
            {"right": 0, "wrong": 0, "failed": 0, "disconnected": 0, "chained": 0}
        )
        self.open: dict[int, Stream] = {}
        self.stop = threading.Event()
        self._stub = mesh.stub
        self._expected = {job: Stream(mesh.stub, job).result() for job in JOBS}

    def client(self, number: int) -> None:
        rng = random.Random(number)
        while not self.stop.is_set():
            salt = rng.choice(["", "", "shared"])
            stream = self.open[number] = Stream(self._stub, rng.choice(JOBS), salt)
            outcome = self._outcome(stream)
            self.counts[outcome] += 1
            if outcome == "right":
                chain = dict(stream.call.initial_metadata()).get("x-kvrelay-prefill-chain", "")
                self.counts["chained"] += "," in chain

    def _outcome(self, stream: Stream) -> str:
        try:
            return "right" if agree(stream.result(), self._expected[stream.job]) else "wrong"
        except (grpc.RpcError, RuntimeError) as error:
            if stream.left:
                return "disconnected"
            print(error, file=sys.stderr)
            return "failed"


def inflict(mesh: Cluster, node: Node, fault: str) -> tuple[float, bool]:
    """Returns the seconds until /mesh showed it, and whether the node was a link of a chain."""

    def is_link() -> bool:
        prefills = [each for each in mesh.router.nodes() if each["role"] == "prefill"]
        passes = [(each["address"], p) for each in prefills for p in each["passes"]]
        running = [(at, p["request_id"]) for at, p in passes if p["state"] == "computing"]
        own = {request_id for at, request_id in running if at == node.link.address}
        return any(request_id in own for at, request_id in running if at != node.link.address)

    def noticed() -> bool:
        broken = any(node.kv_link.address in each["failed_links"] for each in mesh.router.nodes())
        return broken or mesh.entry(node)["state"] != "ready"

    # Seldom enough to leave the routers of several meshes their CPU.
    poll = partial(wait_for, seconds=300, pause=0.1)
    # An idle node can neither hang nor find a cut link.
    patience = time.monotonic() + (1 if node.role == "prefill" else 0)
    poll(lambda: is_link() or (time.monotonic() > patience and mesh.entry(node)["running"]))
    in_chain = is_link()
    began = time.monotonic()
    node.harm(fault)
    poll(noticed)
    seconds = time.monotonic() - began
    node.mend()
    node.set_pace(PACE_SECONDS)
    poll(lambda: not noticed())
    return seconds, in_chain


def under_faults(
    mesh: Cluster, count: int, rng: random.Random
) -> tuple[Counter[str], dict[str, list[float]]]:
    """Returns the counts of outcomes, and the seconds in which each kind of fault was noticed."""
    load, nodes = Load(mesh), [*mesh.prefills, *mesh.decodes]
    seconds: dict[str, list[float]] = {}
    for node in nodes:
        node.set_pace(PACE_SECONDS)
    with ThreadPoolExecutor(CLIENTS) as pool:
        clients = [pool.submit(load.client, number) for number in range(CLIENTS)]
        try:
            for done in range(count):
                time.sleep(rng.uniform(0.1, 0.5))
                node, fault = rng.choice(nodes), rng.choice([*FAULTS, "disconnect"])
                if fault == "disconnect":
                    for number in rng.sample(range(CLIENTS), 3):
                        load.open[number].leave()
                else:
                    noticed_after, in_chain = inflict(mesh, node, fault)
                    seconds.setdefault(f"{fault} {node.role}", []).append(noticed_after)
                    load.counts["faults_on_links"] += in_chain
                print(f"{done + 1} faults: {dict(load.counts)}", file=sys.stderr)
        finally:
            load.stop.set()
        for client in clients:
            client.result()
    load.counts["faults"] = count
    load.counts["kv_tokens_held"] = sum(node["kv_tokens_held"] for node in mesh.settle())
    return load.counts, seconds


def on_all(meshes: list[Cluster], count: int, seed: int) -> list[dict[str, Any]]:
    shares = [len(range(index, count, len(meshes))) for index in range(len(meshes))]
    rngs = [random.Random(seed + index) for index in range(len(meshes))]
    counts: Counter[str] = Counter()
    seconds: dict[str, list[float]] = {}
    with ThreadPoolExecutor(len(meshes)) as pool:
        for its_counts, its_seconds in pool.map(under_faults, meshes, shares, rngs):
            counts.update(its_counts)
            for name, each in its_seconds.items():
                seconds.setdefault(name, []).extend(each)
    return [
        dict(counts),
        *(
            {"fault": name, "times": len(each), "noticed_within_s": max(each)}
            for name, each in sorted(seconds.items())
        ),
    ]


def cost_of_a_kill(mesh: Cluster) -> dict[str, Any]:
    """The gap in a lone stream, beside the time to first token of a prompt of that length."""
    gaps, recomputes = [], []
    for seed in range(5):
        for node in (*mesh.prefills, *mesh.decodes):
            node.set_pace(0)
        began, alone = time.monotonic(), Stream(mesh.stub, Job(seed, 1000, 1))
        alone.result()
        recomputes.append(alone.times[0] - began)
        stream = Stream(mesh.stub, Job(seed, 900, 600))
        wait_for(lambda stream=stream: len(stream.tokens) > 100)  # type: ignore[misc]
        address = dict(stream.call.initial_metadata())["x-kvrelay-decode"]
        victim = next(node for node in mesh.decodes if node.link.address == address)
        victim.harm("kill")
        stream.result()
        gaps.append(max(b - a for a, b in itertools.pairwise(stream.times)))
        victim.mend()
        mesh.settle()
    return {"longest_gap_after_kill_s": max(gaps), "recompute_s": statistics.median(recomputes)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--meshes", type=int, default=1)
    parser.add_argument("--patience", type=float, default=1, help="scales the mesh's timeouts")
    parser.add_argument("--tiny", action="store_true", help="a model that takes next to no CPU")
    args = parser.parse_args()

    os.environ["PACED_TOKEN_SECONDS"] = str(TOKEN_SECONDS)
    os.environ["PACED_PATIENCE"] = str(args.patience)
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # as a node sets it, before its imports
    with tempfile.TemporaryDirectory() as model, ExitStack() as stack:
        if args.tiny:
            save_quick_llama(Path(model))  # type: ignore[no-untyped-call]
        else:
            write_dummy("long", Path(model))
        flags = FLAGS if args.tiny else [*FLAGS, "--load-format=dummy"]
        meshes = []
        for index in range(args.meshes):
            logs = Path(f"build/benchmarks/fault-logs/{index}")
            logs.mkdir(parents=True, exist_ok=True)
            mesh = cluster(
                model, logs, 2, flags, ["--max-num-seqs=3"], prefill_nodes=3, forked=True
            )
            meshes.append(stack.enter_context(mesh))
        rows = [report.show(cost_of_a_kill(meshes[0]))]
        rows += map(report.show, on_all(meshes, args.faults, args.seed))
    report.save("faults", rows)


if __name__ == "__main__":
    main()
