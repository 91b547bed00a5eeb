"""Prometheus's format, and the metrics that follow from a node's status."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import prometheus_client
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector, CollectorRegistry
from starlette.responses import Response

from kvrelay.v1.node_pb2 import NodeRole, NodeStatus

# A name that ends in _total is a counter, and any other a gauge.
_OF_A_NODE: list[tuple[str, str, Callable[[NodeStatus], float]]] = [
    ("requests_running", "Requests that hold KV.", lambda s: s.running),
    ("requests_waiting", "Requests that wait for room or their turn.", lambda s: s.waiting),
    ("backlog_seconds", "Compute owed to prompts.", lambda s: sum(w.seconds for w in s.queue)),
    ("kv_tokens_held", "KV room taken by live requests.", lambda s: s.kv_tokens_held),
    ("kv_tokens_cached", "KV room taken by idle prefixes.", lambda s: s.kv_tokens_cached),
    ("kv_tokens_capacity", "KV room in all.", lambda s: s.kv_tokens_total),
    ("kv_bytes_total", "KV sent or received.", lambda s: s.counters.kv_bytes),
    ("computed_tokens_total", "Positions computed.", lambda s: s.counters.computed_tokens),
    ("encoded_pictures_total", "Pictures encoded.", lambda s: s.counters.encoded_pictures),
    ("preemptions_total", "Sequences given up for room.", lambda s: s.counters.preemptions),
    ("busy_seconds_total", "Time spent computing.", lambda s: s.counters.busy_seconds),
    ("prompt_seconds_total", "Time spent on prompts.", lambda s: s.counters.prompt_seconds),
    ("waited_seconds_total", "Time that prompts waited.", lambda s: s.counters.waited_seconds),
    (
        "exposed_transfer_seconds_total",
        "Time that transfers went on after their prefill had ended.",
        lambda s: s.counters.exposed_transfer_seconds,
    ),
    ("memory_hit_tokens_total", "Tokens found in memory.", lambda s: s.counters.memory_hit_tokens),
    ("disk_hit_tokens_total", "Tokens loaded from disk.", lambda s: s.counters.disk_hit_tokens),
    ("peer_hit_tokens_total", "Tokens that a peer had.", lambda s: s.counters.peer_hit_tokens),
    ("store_bytes", "KV in the store's folder.", lambda s: s.store.stored_bytes),
    ("store_capacity_bytes", "That folder's cap.", lambda s: s.store.max_bytes),
    ("store_limit_bytes", "The cap, or what its disk allows.", lambda s: s.store.limit_bytes),
    ("store_failing", "1 if the last write failed.", lambda s: bool(s.store.failure)),
    ("store_read_bytes_total", "KV loaded from it.", lambda s: s.store.read_bytes),
    ("store_written_bytes_total", "KV written to it.", lambda s: s.store.written_bytes),
    ("store_pending_writes", "Prefixes that wait to be written.", lambda s: s.store.pending_writes),
    ("store_dropped_writes_total", "Prefixes not written whole.", lambda s: s.store.dropped_writes),
    ("store_faults_total", "Failed reads and writes.", lambda s: s.store.faults),
]


@dataclass(eq=False)
class NodeCollector(Collector):
    statuses: Callable[[], Mapping[str, NodeStatus]]  # by address

    def collect(self) -> Iterator[Metric]:
        statuses = self.statuses()
        for name, meaning, read in _OF_A_NODE:
            kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            family = kind(f"kvrelay_{name}", meaning, labels=["role", "address"])
            for address, status in statuses.items():
                role = NodeRole.Name(status.role).removeprefix("NODE_ROLE_").lower()
                family.add_metric([role, address], read(status))
            yield family


def process_registry() -> CollectorRegistry:
    """Makes a registry that has this process's CPU time and memory."""
    prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
    registry = CollectorRegistry()
    prometheus_client.ProcessCollector(registry=registry)
    return registry


def metrics_response(registry: CollectorRegistry) -> Response:
    content = prometheus_client.generate_latest(registry)
    return Response(content, media_type="text/plain; version=0.0.4; charset=utf-8")
