"""A model that is ready to run: what the loader gives a node."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from engine.backends.gpu.device import Device
from engine.graph.backend import Backend, Capacity
from engine.graph.batch import BASE_MODEL
from engine.graph.cache_layout import CacheLayout
from engine.kv.spec import CacheSpec
from engine.loading.host import Host
from engine.loading.kv_budget import KvBudget
from engine.models.config import ModelConfig
from engine.picture_pass import PicturePasses
from engine.speed import Speedometer
from engine.weights.formats.precision import Precision
from kvrelay.internal.pictures.preprocessing import Preprocessing
from kvrelay.v1.common_pb2 import Fingerprint


@dataclass(frozen=True)
class OnGpu:
    """What a model has only when it is on a GPU."""

    device: Device
    pool_spec: CacheSpec  # of the cache on the card, whose type may be narrower than the wire's
    staging_blocks: int  # pinned host pages, in which incoming KV waits
    progress: Callable[[], int]
    check_health: Callable[[], object]


@dataclass(frozen=True)
class LoadedDraft:
    """A smaller model that guesses a model's tokens, with a paged KV cache of its own."""

    backend: Backend
    speed: Speedometer
    capacity: Capacity  # of the one workspace that memory was left for
    kv: Tensor
    layout: CacheLayout
    max_model_len: int
    states: Tensor | None = None  # if it has recurrent layers


@dataclass(frozen=True)
class LoadedTower:
    """What turns a picture's file into features."""

    preprocessing: Preprocessing
    passes: PicturePasses
    speed: Speedometer  # whose spans are a picture's tiles


@dataclass(frozen=True)
class LoadedModel:
    config: ModelConfig
    backend: Backend
    host: Host
    cache_spec: CacheSpec  # of the cache in host memory
    budget: KvBudget
    speed: Speedometer
    fingerprint: Fingerprint
    precision: Precision  # as the flags have it, whatever form the kernels hold the weights in
    gpu: OnGpu | None
    draft: LoadedDraft | None = None
    adapters: tuple[str, ...] = ()  # the digests of its LoRA adapters
    tower: LoadedTower | None = None  # only on a prefill node
    picture_refusal: str = ""  # why such a node has none, if its model does

    @property
    def device(self) -> str:
        return self.gpu.device.kind if self.gpu else "cpu"

    def adapter_number(self, digest: str) -> int:
        """Returns the number by which batches know one of its adapters. "" is the base model."""
        return 1 + self.adapters.index(digest) if digest else BASE_MODEL

    def check_health(self) -> None:
        """Raises SetupError if the device gets a plain prompt wrong. A CPU is trusted."""
        if self.gpu:
            self.gpu.check_health()

    def progress(self) -> int:
        """Returns a count that changes all through a step, however long that is."""
        return self.gpu.progress() if self.gpu else self.host.progress()
