"""A router's metrics. Each request is counted by one router, so sums over routers are right."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, TypeVar, get_args

from prometheus_client import Counter, Gauge, Histogram
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from kvrelay.internal.telemetry.metrics import NodeCollector, process_registry
from kvrelay.v1.decode_pb2 import Speculation
from kvrelay.v1.node_pb2 import NodeStatus
from router.lineup import Listing, ModelState
from router.mesh.dispatch.failures import CAUSE_NAMES
from router.mesh.nodes.expectation import Role
from router.mesh.nodes.node import State
from router.mesh.nodes.pool import NodePool
from router.mesh.nodes.registry import Registry
from router.telemetry.activity import Activity

M = TypeVar("M", Counter, Gauge, Histogram)

_STEPS = (1, 1.5, 2, 3, 5, 7.5)
# From 1 ms to 2 hours: a CPU can take that long over a prompt.
_SECONDS = [round(step * 10.0**power, 4) for power in range(-3, 4) for step in _STEPS]
_TOKENS = [step * 10**power for power in range(6) for step in (1, 2, 5)]
_STATUSES = ("200", "400", "401", "404", "408", "413", "429", "499", "500", "503")
_LINKS = (1, 2, 3, 4, 6, 8, 12, 16)
_RATIOS = (0.02, 0.05, 0.1, 0.15, 0.2, 0.35, 0.5, 0.75, 1, 2, 5)


class ServedModel(Protocol):
    listing: Listing
    registry: Registry

    @property
    def state(self) -> ModelState: ...


class RouterMetrics:
    """The metrics that name no model, and the families of those that do."""

    def __init__(self, pool: NodePool, *, of_nodes: bool) -> None:
        self.registry = process_registry()
        self._families: dict[str, Any] = {}
        self._add_own_metrics(pool)
        if of_nodes:
            self.registry.register(NodeCollector(partial(_statuses, pool)))

    def watch(self, models: Callable[[], Mapping[str, ServedModel]]) -> None:
        """Adds the gauges that are read from the models at each scrape."""
        self.registry.register(_ModelCollector(models))

    def family(self, kind: type[M], name: str, meaning: str, *labels: str, **options: Any) -> M:
        """Returns a family whose first label is the model's name. The first call makes it."""
        if name not in self._families:
            all_labels = ["model_name", *labels]
            made = kind(name, meaning, all_labels, registry=self.registry, **options)
            self._families[name] = made
        family: M = self._families[name]
        return family

    def _add_own_metrics(self, pool: NodePool) -> None:
        def counter(name: str, meaning: str, label: str, known: Sequence[str]) -> Counter:
            made = Counter(f"kvrelay_{name}", meaning, [label], registry=self.registry)
            for value in known:  # a rate misses the event that creates a series
                made.labels(value)
            return made

        self.requests = counter("requests", "Requests, by how they ended.", "status", _STATUSES)
        self.routes = counter(
            "routes", "Where prompts were computed.", "route", ["local", "remote"]
        )
        causes = list(CAUSE_NAMES.values())
        self.resumptions = counter("resumptions", "Requests sent again.", "cause", causes)

        histogram = partial(Histogram, namespace="kvrelay", registry=self.registry)
        self.predicted_ttft = histogram(
            "predicted_ttft_seconds", "The predicted time to first token.", buckets=_SECONDS
        )
        self.prediction_error = histogram(
            "prediction_error_ratio", "Its distance from the real one, over that.", buckets=_RATIOS
        )
        self.chain_length = histogram(
            "prefill_chain_length", "The prefill nodes on a remote prompt.", buckets=_LINKS
        )
        nodes = Gauge("kvrelay_nodes", "Nodes known.", ["role", "state"], registry=self.registry)
        for role in get_args(Role):
            for state in get_args(State):
                nodes.labels(role, state).set_function(partial(_count_nodes, pool, role, state))


class Metrics:
    """The metrics of one model. A successor with its name goes on with the same series."""

    def __init__(self, model_name: str, router: RouterMetrics) -> None:
        self.model_name = model_name
        self.router = router
        self.activity = Activity()
        self._requests = router.family(
            Counter, "kvrelay_model_requests", "A model's requests, by how they ended.", "status"
        )
        for status in _STATUSES:  # a rate misses the event that creates a series
            self._requests.labels(model_name, status)
        self.audio_seconds = router.family(
            Counter, "kvrelay_audio_seconds", "The length of the recordings transcribed."
        ).labels(model_name)
        self._add_vllm_metrics()

    def count_request(self, status: int) -> None:
        self.router.requests.labels(status).inc()
        self._requests.labels(self.model_name, status).inc()

    def count_resumption(self, cause: str) -> None:
        self.router.resumptions.labels(cause).inc()
        if cause == "preempted":
            self._preemptions.inc()

    def count_speculation(self, counts: Speculation) -> None:
        self._drafts.inc(counts.drafts)
        self._draft_tokens.inc(counts.draft_tokens)
        self._accepted_tokens.inc(counts.accepted_tokens)

    def _add_vllm_metrics(self) -> None:
        """Adds the metrics that have vLLM's names, by which gateways and dashboards know them."""
        model = self.model_name
        family = self.router.family

        def gauge(name: str, meaning: str) -> Gauge:
            return family(Gauge, f"vllm:{name}", meaning).labels(model)

        def counter(name: str, meaning: str) -> Counter:
            return family(Counter, f"vllm:{name}", meaning).labels(model)

        def histogram(name: str, meaning: str, buckets: Sequence[float] = _SECONDS) -> Histogram:
            return family(Histogram, f"vllm:{name}", meaning, buckets=buckets).labels(model)

        self.waiting = gauge("num_requests_waiting", "Requests that have had no token yet.")
        self.running = gauge("num_requests_running", "Requests that have begun their output.")

        self.prompt_tokens = counter("prompt_tokens", "Prompt tokens, cached ones included.")
        self.output_tokens = counter("generation_tokens", "Output tokens.")
        self.cache_queries = counter("prefix_cache_queries", "Prompt tokens looked up.")
        self.cache_hits = counter("prefix_cache_hits", "Prompt tokens found in a prefix cache.")
        self._preemptions = counter("num_preemptions", "Times that a request lost its pages.")
        self._drafts = counter("spec_decode_num_drafts", "Steps that checked a draft.")
        self._draft_tokens = counter("spec_decode_num_draft_tokens", "Tokens in those drafts.")
        self._accepted_tokens = counter("spec_decode_num_accepted_tokens", "Those then drawn.")
        finished = family(Counter, "vllm:request_success", "Requests ended.", "finished_reason")
        self.finished = {why: finished.labels(model, why) for why in ("stop", "length", "abort")}

        self.ttft = histogram("time_to_first_token_seconds", "From arrival to the first token.")
        self.queue_time = histogram("request_queue_time_seconds", "The part of that spent waiting.")
        self.prefill_time = histogram(
            "request_prefill_time_seconds", "The rest: compute and transfer."
        )
        self.inter_token_latency = histogram("inter_token_latency_seconds", "Between two tokens.")
        self.time_per_output_token = histogram(
            "request_time_per_output_token_seconds", "A request's mean gap."
        )
        self.decode_time = histogram("request_decode_time_seconds", "From first token to last.")
        self.e2e_latency = histogram(
            "e2e_request_latency_seconds", "From arrival to the last token."
        )
        self.prompt_length = histogram("request_prompt_tokens", "A prompt's length.", _TOKENS)
        self.output_length = histogram("request_generation_tokens", "An output's length.", _TOKENS)


@dataclass(eq=False)
class _ModelCollector(Collector):
    models: Callable[[], Mapping[str, ServedModel]]

    def collect(self) -> Iterator[Metric]:
        def gauge(name: str, meaning: str, *labels: str) -> GaugeMetricFamily:
            return GaugeMetricFamily(name, meaning, labels=["model_name", *labels])

        usage = gauge("vllm:kv_cache_usage_perc", "Share of decode nodes' KV that is held, 0 to 1.")
        states = gauge("kvrelay_model_state", "1 for the state that a model is in.", "state")
        nodes = gauge("kvrelay_node_info", "1 for each node of a model.", "role", "address")
        links = gauge("kvrelay_failed_links", "Links that bring a node no KV.", "role", "address")
        targets = gauge("kvrelay_ttft_slo_seconds", "The model's --ttft-slo, if it has one.")
        for name, model in self.models().items():
            usage.add_metric([name], _kv_usage(model.registry))
            for state in get_args(ModelState):
                states.add_metric([name, state], model.state == state)
            receivers = [receiver for _, receiver in model.registry.failed_links()]
            for node in model.registry:
                labels = [name, node.role, node.address]
                nodes.add_metric(labels, 1)
                links.add_metric(labels, receivers.count(node.address))
            if target := model.listing.settings.ttft_slo:
                targets.add_metric([name], target)
        yield from (usage, states, nodes, links, targets)


def _statuses(pool: NodePool) -> dict[str, NodeStatus]:
    """Returns the status of each node that has one, by its address."""
    return {node.address: node.ledger.status for node in pool if node.ledger.status.role}


def _kv_usage(mesh: Registry) -> float:
    statuses = [node.ledger.status for node in mesh if node.role == "decode"]
    total = sum(status.kv_tokens_total for status in statuses)
    return sum(status.kv_tokens_held for status in statuses) / max(total, 1)


def _count_nodes(pool: NodePool, role: Role, state: State) -> int:
    return sum((node.role, node.state) == (role, state) for node in pool)
