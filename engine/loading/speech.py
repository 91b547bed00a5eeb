"""From settings to a model that transcribes, on this process's CPUs."""

import logging
from dataclasses import dataclass

from engine.graph.backend import Backend
from engine.graph.program import Program
from engine.loading.encoder import activation_bytes, refuse_text_only_settings
from engine.loading.host import Host
from engine.loading.opened_model import OpenedModel, choose_precision, open_weight_cache
from engine.loading.targets.cpu import CpuWeights, choose_cpu_kernels
from engine.models.config import DECODE, ENCODE
from engine.models.whisper import PROJECT, STEM, read_whisper_config
from engine.settings import EngineSettings
from engine.speech.cache import SlotShape
from engine.speech.decoder import SpeechDecoder
from engine.speech.encoder import SpeechEncoder
from engine.weights.formats.precision import DTYPES
from engine.weights.sources.source import RandomWeights
from engine.weights.sources.whisper_files import WhisperFiles
from kvrelay.internal.checkpoint.checkpoint import Checkpoint
from kvrelay.internal.checkpoint.speech import PIECE_POSITIONS, TRANSCRIBE, SpeechSpec, speech_spec
from kvrelay.internal.errors import SetupError
from kvrelay.internal.units import format_size
from kvrelay.v1.common_pb2 import Fingerprint

log = logging.getLogger(__name__)

# A step reads each piece's own KV, which by then is far more than the weights that they share.
_USUAL_SLOTS = 16
_ENCODER = (STEM, ENCODE)
_DECODER = (PROJECT, DECODE)


@dataclass(frozen=True)
class OpenedWhisper:
    """The programs that a node runs, and the memory that it needs beside their weights."""

    whole: OpenedModel  # its program has the instructions of them all, and is never run
    spec: SpeechSpec
    programs: dict[str, Program]
    slot_shape: SlotShape
    slots: int  # the pieces that it decodes at once. A prefill node has none

    @property
    def activation_bytes(self) -> int:
        stem = activation_bytes(self.programs[STEM], 2 * PIECE_POSITIONS)
        return stem + activation_bytes(self.programs[ENCODE], PIECE_POSITIONS)

    @property
    def kv_bytes(self) -> int:
        return self.slots * self.slot_shape.bytes


@dataclass(frozen=True)
class LoadedWhisper:
    spec: SpeechSpec
    encoder: SpeechEncoder
    decoder: SpeechDecoder | None  # None on a prefill node
    host: Host
    kernels: str
    fingerprint: Fingerprint


def open_whisper(settings: EngineSettings, max_slots: int) -> OpenedWhisper:
    """Finds or downloads the checkpoint, and records its programs. It loads no weights."""
    refuse_text_only_settings(settings, "transcribes")
    dummy = settings.load_format == "dummy"
    checkpoint = Checkpoint.of(settings, weights=not dummy, check=read_whisper_config)
    config = read_whisper_config(checkpoint.config)
    names = _ENCODER + _DECODER if max_slots else _ENCODER
    programs = {name: config.record(name) for name in names}
    whole = OpenedModel(
        checkpoint=checkpoint,
        config=config,
        program=Program.joined(programs.values()),
        source=RandomWeights() if dummy else WhisperFiles(checkpoint),
        precision=choose_precision(settings, checkpoint, config),
        cache=open_weight_cache(settings),
        has_int8_kv=settings.has_int8_kv,
    )
    slot_shape = SlotShape(config.record(DECODE), config.max_positions, whole.cache_spec.dtype)
    slots = min(max_slots, _slots_within(settings, slot_shape)) if max_slots else 0
    return OpenedWhisper(whole, speech_spec(checkpoint), programs, slot_shape, slots)


def load_whisper(settings: EngineSettings, max_slots: int = 0) -> LoadedWhisper:
    """Loads the encoder, and with `max_slots` the decoder too, for at most so many pieces."""
    model = open_whisper(settings, max_slots)
    host = Host(settings)
    kernels = choose_cpu_kernels(settings.kernels, model.whole, host)
    fingerprint = Fingerprint(encoder=TRANSCRIBE)
    fingerprint.MergeFrom(model.whole.fingerprint)
    backends = _load_backends(model, kernels, host)

    threads = len(host.cpus) + len(settings.borrow_cpus or ())
    dtype = DTYPES[model.whole.precision.dtype]
    encoder = SpeechEncoder(backends[STEM], backends[ENCODE], dtype, threads)
    decoder = None
    log.info("Kernels %s on CPUs %s. Task transcribe", kernels, host.cpus)
    if model.slots:
        sizes = model.slot_shape, model.slots, model.spec.max_tokens
        decoder = SpeechDecoder(backends[PROJECT], backends[DECODE], *sizes, threads)
        log.info("KV cache %s, for %d pieces of 30 s", format_size(model.kv_bytes), model.slots)
    host.pool.rest()  # lends its cores until the first request
    return LoadedWhisper(model.spec, encoder, decoder, host, kernels, fingerprint)


def _load_backends(model: OpenedWhisper, kernels: str, host: Host) -> dict[str, Backend]:
    """Packs the encoder apart from the decoder, so that both kinds of node share its weights."""
    whole = model.whole
    sides = [_ENCODER, _DECODER] if model.slots else [_ENCODER]
    programs = [{name: model.programs[name] for name in side} for side in sides]
    weights = [
        CpuWeights(kernels, Program.joined(each.values()), whole.source, whole.precision)
        for each in programs
    ]
    weight_bytes = sum(each.private_bytes for each in weights)
    host.claim_memory_without_kv(weight_bytes, model.activation_bytes + model.kv_bytes)
    log.info("Loading %s weights", whole.precision.quantization or whole.precision.dtype)
    for each in weights:
        each.map_cached(whole.cache, whole.fingerprint.weights, host)
    backends: dict[str, Backend] = {}
    for each, its_programs in zip(weights, programs, strict=True):
        backends |= each.start_backends(its_programs, host, whole.cache)
    return backends


def _slots_within(settings: EngineSettings, slot_shape: SlotShape) -> int:
    size = settings.kv_cache_memory_bytes
    if size is None:
        return _USUAL_SLOTS
    if size < slot_shape.bytes:
        raise SetupError(
            f"--kv-cache-memory-bytes must be at least {format_size(slot_shape.bytes)}, "
            "which is the KV of 30 s of sound."
        )
    return size // slot_shape.bytes
