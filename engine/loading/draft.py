"""Loads a draft model for speculation, beside a target model and on the same threads or card."""

import logging
from dataclasses import replace

from engine.backends.cpu import _native
from engine.backends.gpu.backend import workspace_bytes
from engine.backends.gpu.device import Device
from engine.backends.gpu.paged_kv import DeviceKv
from engine.backends.gpu.weights import weight_bytes
from engine.backends.reference.ipex import IPEX
from engine.graph.backend import Backend, Capacity
from engine.kv.paged import PagedKv
from engine.loading.host import Host
from engine.loading.loaded_model import LoadedDraft, LoadedModel
from engine.loading.opened_model import OpenedModel
from engine.loading.selection import REFERENCE
from engine.loading.targets import cpu, gpu
from engine.loading.targets.calibration import time_layers
from engine.settings import DeviceSettings
from engine.speed import Speedometer
from kvrelay.internal.errors import SetupError
from kvrelay.internal.scheduling.prefix_keys import BLOCK_TOKENS
from kvrelay.internal.units import format_size

log = logging.getLogger(__name__)

# Drafting pays only in small batches, so it needs little room.
_MOST_STREAMS = 32
_CACHE_TOKENS = 8192
_STATE_SLOTS = 27  # with recurrent layers, for the longest drafts of three streams
_LEAST_ROWS = 2 * _MOST_STREAMS  # a stream may have two new tokens


class DraftLoader:
    """Making it reads no weights, so the target's memory can be planned around `memory_bytes`."""

    def __init__(self, settings: DeviceSettings, step_tokens: int) -> None:
        """`settings` are the node's, with the draft's model, precision and length put in."""
        self._settings = settings
        self._model = OpenedModel.of(settings)
        self._spec = self._model.cache_spec.without_windows()
        limit = self._model.config.max_positions
        self.max_model_len = min(settings.max_model_len or limit, limit)
        self._num_pages = max(_CACHE_TOKENS, 2 * self.max_model_len) // BLOCK_TOKENS
        self._state_slots = _STATE_SLOTS if self._spec.state_bytes else 0
        rows = max(step_tokens, _LEAST_ROWS)
        self._capacity = Capacity(rows, rows, sequences=_MOST_STREAMS, samples=_MOST_STREAMS)
        self.memory_bytes = self._estimate_bytes()  # of the host or the card, with its KV cache
        self.format = self._model.precision.quantization or self._model.precision.dtype

    def load(self, target: LoadedModel) -> LoadedDraft:
        """Loads it with the target's kernels, since the two share their threads."""
        size = format_size(self.memory_bytes)
        log.info("Loading the draft model as %s: %s with its KV cache", self.format, size)
        kv: DeviceKv | PagedKv
        if target.gpu:
            backend, speed = self._load_on_gpu(target.backend.name, target.gpu.device)
            kv = DeviceKv(self._spec, self._num_pages, target.gpu.device, self._state_slots)
        else:
            backend, speed = self._load_on_cpu(target.backend.name, target.host)
            kv = PagedKv(self._spec, self._num_pages, self._state_slots)
        return LoadedDraft(
            backend,
            speed,
            self._capacity,
            kv.tensor,
            self._spec.layout,
            self.max_model_len,
            kv.states,
        )

    def _estimate_bytes(self) -> int:
        model = self._model
        if self._settings.device == "cpu":
            wanted = self._settings.kernels
            kernels = wanted if wanted in (REFERENCE, IPEX) else _native.builds()[0]
            taken = self._cpu_weights(kernels).private_bytes
        else:
            taken = weight_bytes(model.program, model.precision, model.source)
            taken += workspace_bytes(model.program, self._capacity)
        taken += (1 + self._state_slots) * self._spec.state_bytes
        return taken + self._num_pages * self._spec.page_bytes

    def _load_on_cpu(self, kernels: str, host: Host) -> tuple[Backend, Speedometer]:
        model = self._model
        try:
            cpu.choose_cpu_kernels(kernels, model, host)
        except SetupError as error:  # it names --kernels, which the user may not have given
            raise SetupError(f"It must run on the main model's kernels. {error}") from error
        weights = self._cpu_weights(kernels)
        weights.map_cached(model.cache, model.fingerprint.weights, host)
        backend = weights.start_backend(host, model.cache)
        speed = time_layers(backend, self._spec, host.pool, self._capacity.rows)
        host.pool.rest()
        return backend, speed

    def _load_on_gpu(self, kernels: str, device: Device) -> tuple[Backend, Speedometer]:
        settings = replace(self._settings, kernels=kernels)
        model = gpu.in_a_type_of(device, self._model, settings.dtype)
        self._spec = model.cache_spec.without_windows()
        backend = gpu.start_backend(settings, device, model, self._spec)
        return backend, gpu.time_steps(backend, device, self._spec, self._capacity.rows)

    def _cpu_weights(self, kernels: str) -> cpu.CpuWeights:
        model = self._model
        return cpu.CpuWeights(kernels, model.program, model.source, model.precision)
