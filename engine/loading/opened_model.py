"""A checkpoint, read as far as it can be without choosing a device."""

import logging
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import torch

from engine.graph.program import Program
from engine.kv.spec import CacheSpec
from engine.loading.opened_tower import OpenedTower
from engine.models import encoder_error, read_config
from engine.models.config import ModelConfig
from engine.models.decoder import LM_HEAD, Decoder
from engine.settings import EngineSettings
from engine.weights.disk_cache import DiskCache, default_folder
from engine.weights.formats.precision import DTYPES, Precision
from engine.weights.held import held_formats
from engine.weights.lora import lora_bytes, with_adapters
from engine.weights.sources.gguf_source import GgufSource
from engine.weights.sources.scheme import parse_scheme, quantization_at_load
from engine.weights.sources.source import RandomWeights, Safetensors, Source
from engine.weights.unfusing import unfuse_mixed
from kvrelay.internal.checkpoint.adapters import Adapter, open_adapters
from kvrelay.internal.checkpoint.checkpoint import Checkpoint
from kvrelay.internal.checkpoint.task import task_of
from kvrelay.internal.checkpoint.vision_lora import open_vision_lora
from kvrelay.internal.checkpoint.weight_files import sample_digest
from kvrelay.internal.errors import SetupError
from kvrelay.internal.paths import user_path
from kvrelay.v1.common_pb2 import Fingerprint

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class OpenedModel:
    checkpoint: Checkpoint
    config: ModelConfig
    program: Program
    source: Source
    precision: Precision
    cache: DiskCache
    has_int8_kv: bool = False
    adapters: tuple[str, ...] = ()  # the digests of those in the program, in their order there
    tower: OpenedTower | None = None  # only on a prefill node
    picture_refusal: str = ""  # why such a node has none, if its model does

    @classmethod
    def of(cls, settings: EngineSettings) -> Self:
        """Finds or downloads the checkpoint, and records its program. It loads no weights."""
        dummy = settings.load_format == "dummy"
        checkpoint = Checkpoint.of(settings, weights=not dummy, check=supported_config)
        if task_of(checkpoint, settings.task) != "generate":
            raise encoder_error()
        config = read_config(checkpoint.config)
        if settings.has_int8_kv and any(each.qkv_bias for each in config.decoder.attentions):
            log.warning(
                "This model's keys have a bias, which can make --kv-cache-dtype int8 much less "
                "exact. Compare its answers with and without the flag."
            )
        source = RandomWeights() if dummy else open_source(checkpoint)
        if isinstance(source, Safetensors):
            config = config.with_decoder(_tied_as_stored(config.decoder, source))
        precision = choose_precision(settings, checkpoint, config)
        cache = open_weight_cache(settings)
        tower = None
        refusal = ""
        try:
            if settings.wants_tower:
                tower = OpenedTower.of(settings, checkpoint, source, precision)
            if tower:
                config = config.with_decoder(tower.tower.adapt(config.decoder))
        except SetupError as error:  # its text is still served
            tower = None
            refusal = str(error)
        program = config.record()
        if isinstance(source, GgufSource):
            source.refuse_unused(program)
            if settings.tensor_parallel_size == 1:  # ranks divide Q, K and V as one linear
                program = unfuse_mixed(program, source)
        adapters = {each.digest: each for each in _adapters(settings, checkpoint)}
        program = with_adapters(program, list(adapters.values()))
        return cls(
            checkpoint=checkpoint,
            config=config,
            program=program,
            source=source,
            precision=precision,
            cache=cache,
            has_int8_kv=settings.has_int8_kv,
            adapters=tuple(adapters),
            tower=tower,
            picture_refusal=refusal,
        )

    def log_widened(self, *, keeps_blocks: bool) -> None:
        """Says what it costs if a GGUF file's types are held in wider formats."""
        if isinstance(self.source, GgufSource):
            precision = self.precision.on_cpu() if keeps_blocks else self.precision
            self.source.log_widened(held_formats(self.program, self.source, precision))

    @property
    def adapter_bytes(self) -> int:
        """The memory of the adapters, of which each node holds a copy of its own."""
        return lora_bytes(self.program, DTYPES[self.precision.dtype])

    @property
    def cache_spec(self) -> CacheSpec:
        return replace(self.wire_spec, dtype=torch.int8) if self.has_int8_kv else self.wire_spec

    @property
    def wire_spec(self) -> CacheSpec:
        """The KV as a prefill node holds and sends it."""
        return CacheSpec.of(self.program, DTYPES[self.precision.dtype])

    @cached_property
    def fingerprint(self) -> Fingerprint:
        """The digests that tell models apart. It reads the weights, unless they are known."""
        dummy = isinstance(self.source, RandomWeights)
        return Fingerprint(
            config=self.checkpoint.config_digest(),
            tokenizer=self.checkpoint.tokenizer_digest(),
            weights=self.source.digest() if dummy else self._cached_digest(),
            weight_sample="" if dummy else sample_digest(self.checkpoint),
        )

    def _cached_digest(self) -> str:
        source = self.source
        cached = self.cache.get(
            f"digest {source.stamp()}", 32, lambda: [memoryview(source.digest().encode())]
        )
        return source.digest() if cached is None else bytes(cached).decode()


def open_source(checkpoint: Checkpoint) -> Source:
    gguf = checkpoint.gguf
    return GgufSource(gguf, checkpoint.config) if gguf else Safetensors(checkpoint)


def supported_config(raw: dict[str, Any]) -> ModelConfig:
    """Reads config.json, and refuses whatever it alone shows to be unsupported."""
    config = read_config(raw)
    parse_scheme(raw)
    return config


def choose_precision(
    settings: EngineSettings, checkpoint: Checkpoint, config: ModelConfig
) -> Precision:
    quantization = quantization_at_load(settings.quantization, parse_scheme(checkpoint.config))
    return Precision(_dtype(settings, config), quantization)


def open_weight_cache(settings: EngineSettings) -> DiskCache:
    folder = user_path(settings.cache_dir) if settings.cache_dir else default_folder()
    return DiskCache(folder, settings.cache_max_bytes)


def _adapters(settings: EngineSettings, checkpoint: Checkpoint) -> list[Adapter]:
    """Opens those of --lora-modules, and the model's own for pictures, if the node may get any."""
    takes_pictures = not settings.language_model_only and settings.tensor_parallel_size == 1
    own = open_vision_lora(checkpoint) if takes_pictures else None
    return [*open_adapters(settings.lora_modules), *filter(None, [own])]


def _tied_as_stored(decoder: Decoder, source: Safetensors) -> Decoder:
    """Points a decoder with tied embeddings at the tensors that the checkpoint really has.

    The matrix may be saved under either name, or both. If the two differ, the model was trained
    untied, whatever config.json says. transformers agrees.
    """
    table, head = (f"{decoder.prefix}{name}.weight" for name in (decoder.embeddings, LM_HEAD))
    if decoder.head != decoder.embeddings or not source.has(head):
        return decoder
    if not source.has(table):
        return replace(decoder, embeddings=LM_HEAD, head=LM_HEAD)
    return decoder if source.equal(table, head) else replace(decoder, head=LM_HEAD)


def _dtype(settings: EngineSettings, config: ModelConfig) -> str:
    if settings.dtype == "float16" and config.overflows_float16:
        log.warning("This model's activations can overflow float16 on a GPU. Use --dtype bfloat16.")
    if settings.dtype != "auto":
        return settings.dtype
    keeps_float16 = config.saved_dtype == "float16" and not config.overflows_float16
    return "float16" if keeps_float16 else "bfloat16"
