"""From settings to a model that embeds or scores, on this process's CPUs."""

import logging
import time
from dataclasses import dataclass
from typing import cast

from engine.encode_pass import EncodePasses, EncoderInput
from engine.graph.backend import Backend
from engine.graph.plan import Extent, Plan
from engine.graph.program import Program
from engine.loading.host import Host
from engine.loading.opened_model import OpenedModel, choose_precision, open_weight_cache
from engine.loading.targets.cpu import CpuWeights, choose_cpu_kernels
from engine.models.config import ENCODE
from engine.models.encoders import read_encoder_config
from engine.models.encoders.encoder import Encoder
from engine.settings import EngineSettings
from engine.speed import Speedometer, first_guess
from engine.weights.formats.precision import DTYPES
from engine.weights.sources.encoder_files import EncoderFiles, EncoderGguf
from engine.weights.sources.source import RandomWeights, Source
from engine.weights.unfusing import unfuse_mixed
from kvrelay.internal.checkpoint.adapters import refuse_adapters
from kvrelay.internal.checkpoint.checkpoint import Checkpoint
from kvrelay.internal.checkpoint.task import EncoderSpec
from kvrelay.internal.errors import SetupError
from kvrelay.v1.common_pb2 import Fingerprint

log = logging.getLogger(__name__)

_TIMED_TOKENS = 128


@dataclass(frozen=True)
class LoadedEncoder:
    network: Encoder
    backend: Backend
    passes: EncodePasses
    host: Host
    speed: Speedometer
    fingerprint: Fingerprint
    max_model_len: int


def open_encoder(settings: EngineSettings, spec: EncoderSpec) -> OpenedModel:
    """Finds or downloads the checkpoint, and records its `encode` program. It loads no weights."""
    dummy = settings.load_format == "dummy"
    checkpoint = Checkpoint.of(
        settings, weights=not dummy, check=lambda raw: read_encoder_config(raw, spec)
    )
    config = read_encoder_config(checkpoint.config, spec)
    program = config.record(ENCODE)
    source: Source
    if dummy:
        source = RandomWeights()
    elif checkpoint.gguf:
        source = EncoderGguf(checkpoint.gguf, checkpoint.config, spec.yes_no_ids)
        source.refuse_unused(program)
        program = unfuse_mixed(program, source)
    else:
        source = EncoderFiles(checkpoint, spec.yes_no_ids)
    precision = choose_precision(settings, checkpoint, config)
    cache = open_weight_cache(settings)
    return OpenedModel(checkpoint, config, program, source, precision, cache)


def refuse_text_only_settings(settings: EngineSettings, job: str) -> None:
    """Raises for ranks, IPEX and adapters. `job` goes on from "A model that"."""
    if settings.tensor_parallel_size > 1 or settings.kernels == "ipex":
        raise SetupError(
            f"A model that {job} runs neither on ranks nor on IPEX. "
            "Leave out --tensor-parallel-size and --kernels ipex, and start more nodes."
        )
    refuse_adapters(settings.lora_modules)


def load_encoder(settings: EngineSettings, spec: EncoderSpec) -> LoadedEncoder:
    refuse_text_only_settings(settings, "embeds or scores")
    model = open_encoder(settings, spec)
    model.log_widened(keeps_blocks=True)
    max_model_len = _max_model_len(settings, model.config.max_positions)
    host = Host(settings)
    kernels = choose_cpu_kernels(settings.kernels, model, host)
    fingerprint = Fingerprint(encoder=spec.fingerprint())
    fingerprint.MergeFrom(model.fingerprint)

    weights = CpuWeights(kernels, model.program, model.source, model.precision)
    copy = weights.packed.copy_name(str(model.checkpoint.folder), host.cpus[0])
    activations = activation_bytes(model.program, max_model_len)
    host.claim_memory_without_kv(weights.packed.bytes, activations, shared_as=copy)
    log.info("Loading %s weights", " and ".join(sorted(set(weights.packed.formats.values()))))
    if not weights.map_cached(model.cache, f"{fingerprint.weights} {fingerprint.encoder}", host):
        host.claim_memory_without_kv(weights.private_bytes, activations)
    backend = weights.start_backend(host, model.cache)

    network = cast(Encoder, model.config.networks[ENCODE])
    dtype = DTYPES[model.precision.dtype]
    threads = len(host.cpus) + len(settings.borrow_cpus or ())
    passes = EncodePasses(network, backend, spec.pooling, dtype, threads)
    speed = _calibrate(passes, backend, host, min(network.vocab_size, max_model_len))
    log.info(
        "Kernels %s on CPUs %s. Task %s, %s pooling, max model length %s",
        *(kernels, host.cpus, spec.task, spec.pooling, f"{max_model_len:,}"),
    )
    host.pool.rest()  # lends its cores until the first request
    return LoadedEncoder(network, backend, passes, host, speed, fingerprint, max_model_len)


def activation_bytes(program: Program, tokens: int) -> int:
    """Returns the memory that an input of so many tokens takes in its pass, beside a few tiles."""
    buffers = Plan(program).buffers
    return 4 * tokens * sum(each.width for each in buffers if each.extent is Extent.BATCH)


def _max_model_len(settings: EngineSettings, limit: int) -> int:
    wanted = settings.max_model_len or limit
    if wanted > limit:
        raise SetupError(f"--max-model-len is {wanted:,}, but the model's limit is {limit:,}.")
    return wanted


def _calibrate(passes: EncodePasses, backend: Backend, host: Host, most: int) -> Speedometer:
    """Times an input of one token and a longer one, for a first estimate of the node's speed."""

    def core_seconds(tokens: int) -> float:
        started = time.perf_counter()
        passes.run_whole([EncoderInput(range(tokens))])
        return (time.perf_counter() - started) * host.pool.width()

    count = min(_TIMED_TOKENS, most)
    one, many = (min(core_seconds(tokens), core_seconds(tokens)) for tokens in (1, count))
    return Speedometer(
        first_guess(backend.program, backend.plan, one, many, count), host.pool.width
    )
