"""What the loader needs from the place that it loads a model into."""

from typing import NamedTuple, Protocol

from engine.graph.backend import Backend
from engine.kv.spec import CacheSpec
from engine.loading.host import Host
from engine.loading.kv_budget import KvBudget
from engine.loading.loaded_model import OnGpu
from engine.loading.opened_model import OpenedModel
from engine.speed import Speedometer


class CachePlan(NamedTuple):
    """The KV cache that a node is to allocate."""

    spec: CacheSpec  # of the cache in host memory
    budget: KvBudget
    gpu: OnGpu | None = None


class Target(Protocol):
    """The loader calls each method once, in this order. Any may raise SetupError."""

    model: OpenedModel
    host: Host

    def check_fit(self) -> None:
        """Refuses a model that cannot fit in memory, before minutes are spent on loading it."""

    def load_weights(self) -> Backend: ...

    def calibrate(self, backend: Backend) -> Speedometer:
        """Times a few steps, for a first estimate of the node's speed."""

    def plan_cache(self) -> CachePlan:
        """Sizes the KV cache beside the loaded weights, and logs what was chosen."""
