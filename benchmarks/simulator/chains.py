"""Simulation: what chains gain on one long prompt, and what they cost a mesh that is 80% busy.

The model is Llama 3.1 8B with 16-bit KV, on prefill nodes of 16 cores that are joined at 10 Gb/s.
"""

import argparse
import random
import statistics
from typing import Any

from benchmarks.lib import report
from benchmarks.simulator.costs import Speeds, Wire
from benchmarks.simulator.mesh import Mesh, simulate, simulate_nodes
from benchmarks.simulator.traffic import Request
from engine.graph.cache_layout import CacheLayout
from kvrelay.internal.scheduling.cost import Cost
from router.mesh.routing.candidate import Rules

TARGET_EFFICIENCY = {4: 0.85, 8: 0.75, 16: None}
TARGET_THROUGHPUT_COST = 0.05

TOKENS = 32_000
LOAD = 0.8
LENGTHS = [1000] * 4 + [4000] * 3 + [12_000] * 2 + [TOKENS]
WIRE = Wire(CacheLayout.full(32), token_bytes=32 * 8 * 128 * 2 * 2, bytes_per_second=1.25e9)
_TOKEN_FLOPS, _SQUARED_FLOPS = 2 * 6.98e9, 32 * 4096 * 2
_CORES = 16
_RELAYED_BYTE_CORE_SECONDS = 1e-9  # to send it or to receive it
_SPEED_ERROR = 0.05  # the most by which a node is wrong about its own speed


def build(nodes: int, links: int, flops: float, error: float = 0.0, seed: int = 0) -> Mesh:
    rng = random.Random(seed)
    prompt = Cost(0.1, _TOKEN_FLOPS / flops, _SQUARED_FLOPS / flops)
    usual = Speeds(prompt, 0.1, 0.003, 0, relayed_byte=_RELAYED_BYTE_CORE_SECONDS / _CORES)
    prefills = [usual._replace(error=1 + rng.uniform(-error, error)) for _ in range(nodes)]
    return Mesh(prefills, [usual] * nodes, WIRE, Rules("always", max_chain=links), routers=2)


def one_prompt(nodes: int, flops: float) -> dict[str, Any]:
    def ttft(mesh: Mesh) -> float:
        return simulate(mesh, [Request(1, ((1, TOKENS),), output=1)], 3600)[0].ttft

    alone = ttft(build(nodes, 1, flops))
    chained = ttft(build(nodes, nodes, flops))
    mistaken = [ttft(build(nodes, nodes, flops, _SPEED_ERROR, seed)) for seed in range(5)]
    return {
        "simulation": "one prompt",
        "nodes": nodes,
        "alone_s": alone,
        "chained_s": chained,
        "efficiency": alone / chained / nodes,
        "efficiency_with_speed_errors": alone / statistics.mean(mistaken) / nodes,
        "target": TARGET_EFFICIENCY[nodes],
    }


def under_load(nodes: int, flops: float, count: int) -> dict[str, Any]:
    """Every request is served either way, so the cost is the prefill time that they take."""
    cost = build(1, 1, flops).prefill[0].prompt
    rate = LOAD * nodes / statistics.mean(cost.seconds(0, length) for length in LENGTHS)
    rng = random.Random(0)
    trace = sorted(
        Request(1 + rng.uniform(0, count / rate), ((1 + i, LENGTHS[i % len(LENGTHS)]),), output=1)
        for i in range(count)
    )
    row: dict[str, Any] = {"simulation": f"{LOAD:.0%} load", "nodes": nodes}
    busy = {}
    for name, links in (("without", 1), ("with", nodes)):
        outcomes, prefills = simulate_nodes(build(nodes, links, flops), trace, 3600)
        busy[name] = sum(node.busy_seconds for node in prefills)
        row[f"requests_per_s_{name}"] = count / max(o.request.at + o.ttft for o in outcomes)
        row[f"mean_ttft_s_{name}"] = statistics.mean(each.ttft for each in outcomes)
        short = [each.ttft for each in outcomes if each.request.prompt[0][1] == min(LENGTHS)]
        row[f"short_ttft_s_{name}"] = statistics.mean(short)
    row["chained_share"] = statistics.mean(each.links > 1 for each in outcomes)
    row["throughput_cost"] = 1 - busy["without"] / busy["with"]
    return row | {"target": TARGET_THROUGHPUT_COST}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tflops", type=float, default=5, help="of a prefill node")
    parser.add_argument("--requests", type=int, default=200)
    args = parser.parse_args()

    flops = args.tflops * 1e12
    rows = [report.show(one_prompt(nodes, flops)) for nodes in TARGET_EFFICIENCY]
    rows += [report.show(under_load(nodes, flops, args.requests)) for nodes in TARGET_EFFICIENCY]
    report.save("simulated_chains", rows)


if __name__ == "__main__":
    main()
