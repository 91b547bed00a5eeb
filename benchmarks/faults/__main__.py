"""Seeded faults, one at a time, on two prefill and two decode nodes under load."""

import argparse
import itertools
import random
import statistics
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import grpc

from benchmarks.dummy_model import write_dummy
from benchmarks.lib import report
from tests.support.faults.cluster import FAULTS, Cluster, Node, cluster
from tests.support.faults.streams import Job, Stream, agree
from tests.support.waiting import wait_for

CLIENTS = 8  # more than the decode nodes run at once, so that some are queued
FLAGS = ["--load-format=dummy", "--max-model-len=2048", "--kv-cache-memory-bytes=64M"]
JOBS = [Job(seed, (40, 300, 900)[seed % 3], 30 + 3 * seed) for seed in range(24)]
PACE_SECONDS = 0.03  # which also leaves CPU for the nodes that restart


class Load:
    def __init__(self, mesh: Cluster) -> None:
        self.counts = Counter({"right": 0, "wrong": 0, "failed": 0, "disconnected": 0})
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

    def _outcome(self, stream: Stream) -> str:
        try:
            return "right" if agree(stream.result(), self._expected[stream.job]) else "wrong"
        except (grpc.RpcError, RuntimeError) as error:
            if stream.left:
                return "disconnected"
            print(error, file=sys.stderr)
            return "failed"


def inflict(mesh: Cluster, node: Node, fault: str) -> float:
    """Returns the seconds until /mesh showed it."""

    def noticed() -> bool:
        broken = any(node.kv_link.address in each["failed_links"] for each in mesh.router.nodes())
        return broken or mesh.entry(node)["state"] != "ready"

    wait_for(lambda: mesh.entry(node)["running"])
    began = time.monotonic()
    node.harm(fault)
    wait_for(noticed)
    seconds = time.monotonic() - began
    node.mend()
    node.set_pace(PACE_SECONDS)
    wait_for(lambda: not noticed())
    return seconds


def under_faults(mesh: Cluster, count: int, rng: random.Random) -> list[dict[str, Any]]:
    load, nodes = Load(mesh), [*mesh.prefills, *mesh.decodes]
    seconds: dict[str, list[float]] = {}
    for node in nodes:
        node.set_pace(PACE_SECONDS)
    with ThreadPoolExecutor(CLIENTS) as pool:
        clients = [pool.submit(load.client, number) for number in range(CLIENTS)]
        try:
            for done in range(count):
                time.sleep(rng.uniform(0.1, 1))
                node, fault = rng.choice(nodes), rng.choice([*FAULTS, "disconnect"])
                if fault == "disconnect":
                    for number in rng.sample(range(CLIENTS), 3):
                        load.open[number].leave()
                else:
                    seconds.setdefault(f"{fault} {node.role}", []).append(
                        inflict(mesh, node, fault)
                    )
                print(f"{done + 1} faults: {dict(load.counts)}", file=sys.stderr)
        finally:
            load.stop.set()
        for client in clients:
            client.result()
    held = sum(node["kv_tokens_held"] for node in mesh.settle())
    return [
        {"faults": count, **load.counts, "kv_tokens_held": held},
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
    args = parser.parse_args()

    logs = Path("build/benchmarks/fault-logs")
    logs.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as model:
        write_dummy("long", Path(model))
        with cluster(model, logs, 2, [*FLAGS, "--drain-timeout=0.5"], ["--max-num-seqs=3"]) as mesh:
            rows = [report.show(cost_of_a_kill(mesh))]
            rows += map(report.show, under_faults(mesh, args.faults, random.Random(args.seed)))
    report.save("faults", rows)


if __name__ == "__main__":
    main()
