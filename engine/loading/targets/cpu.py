"""Loads a model onto this process's CPUs."""

import logging
from collections.abc import Mapping

from engine.backends.cpu import _native
from engine.backends.cpu.backend import NativeBackend
from engine.backends.cpu.crossovers import find_crossovers
from engine.backends.cpu.packed_model import PackedModel
from engine.backends.reference import ipex
from engine.backends.reference.interpreter import Interpreter
from engine.graph.backend import Backend
from engine.graph.program import Program
from engine.kv.spec import CacheSpec
from engine.loading.host import Host
from engine.loading.kernel_sets import CpuKernels
from engine.loading.kv_budget import KvBudget, log_states
from engine.loading.loaded_model import LoadedTower
from engine.loading.opened_model import OpenedModel
from engine.loading.selection import REFERENCE, choose_kernels
from engine.loading.self_check import first_fault
from engine.loading.targets.calibration import time_layers, tower_guess
from engine.loading.targets.protocol import CachePlan
from engine.picture_pass import PicturePasses
from engine.settings import EngineSettings
from engine.speed import Speedometer
from engine.weights.disk_cache import DiskCache
from engine.weights.formats.precision import Precision
from engine.weights.sources.source import Source
from kvrelay.internal.errors import SetupError
from kvrelay.internal.units import format_size

log = logging.getLogger(__name__)

_TORCH_BACKENDS = {REFERENCE: Interpreter, ipex.IPEX: ipex.IpexBackend}


class CpuTarget:
    def __init__(self, settings: EngineSettings) -> None:
        self._settings = settings
        self.model = OpenedModel.of(settings)
        self.host = Host(settings)
        self._kernels = choose_cpu_kernels(settings.kernels, self.model, self.host)
        self._weights = CpuWeights(
            self._kernels, self.model.program, self.model.source, self.model.precision
        )
        self._tower_weights = tower_weights(self._kernels, self.model)

    def check_fit(self) -> None:
        """Assumes that the weights will be mapped from the cache, and so shared by local nodes."""
        packed = self._weights.packed
        copy = packed.copy_name(str(self.model.checkpoint.folder), self.host.cpus[0])
        tower_bytes = self._tower_weights.packed.bytes if self._tower_weights else 0
        weight_bytes = (packed.bytes + tower_bytes) * self._settings.weight_copies
        self._budget = self.host.claim_memory(self.model, weight_bytes, shared_as=copy)

    def load_weights(self) -> Backend:
        weights = self._weights
        log.info("Loading %s weights", " and ".join(sorted(set(weights.packed.formats.values()))))
        parts = list(filter(None, [weights, self._tower_weights]))
        digest = self.model.fingerprint.weights
        are_mapped = [each.map_cached(self.model.cache, digest, self.host) for each in parts]
        if not all(are_mapped):
            weight_bytes = sum(each.private_bytes for each in parts) * self._settings.local_nodes
            self._budget = self.host.claim_memory(self.model, weight_bytes)
        return weights.start_backend(self.host, self.model.cache)

    def calibrate(self, backend: Backend) -> Speedometer:
        step_tokens = self._settings.paged_chunk_tokens
        return time_layers(backend, self.model.cache_spec, self.host.pool, step_tokens)

    def load_tower(self, decoder: Backend, speed: Speedometer) -> LoadedTower | None:
        """Raises SetupError if the kernels cannot run it. `speed` is the decoder's."""
        tower = self.model.tower
        weights = self._tower_weights
        if not (tower and weights):
            return None
        host = self.host
        dtype = self.model.wire_spec.dtype
        if not weights.in_torch:
            kernels = CpuKernels(self._kernels, host.pool)
            precision = tower.precision.on_cpu()
            if fault := first_fault(kernels, tower.joined, self.model.source, precision, dtype):
                raise SetupError(f"The {self._kernels} kernels cannot run the tower. {fault}.")
        backends = weights.start_backends(tower.programs, host, self.model.cache)
        threads = len(host.cpus) + len(self._settings.borrow_cpus or ())
        passes = PicturePasses(tower.tower, backends, tower.tables, dtype, threads)
        guess = tower_guess(tower.tile_flops, decoder, speed.core_cost())
        return LoadedTower(tower.preprocessing, passes, Speedometer(guess, host.pool.width))

    def plan_cache(self) -> CachePlan:
        log_choices(self._kernels, str(self.host.cpus), self.model.cache_spec, self._budget)
        return CachePlan(self.model.cache_spec, self._budget)


class CpuWeights:
    """A program's weights, for one set of kernels. Making it reads none of them."""

    def __init__(
        self, kernels: str, program: Program, source: Source, precision: Precision
    ) -> None:
        self._kernels = kernels
        self._program = program
        self._precision = precision.on_cpu()
        self.packed = PackedModel(program, source, self._precision)
        self.in_torch = kernels in _TORCH_BACKENDS  # which hold plain floats, and nothing packed
        self._is_mapped = False

    @property
    def private_bytes(self) -> int:
        """The memory that they take when they are not mapped from the cache."""
        if self.in_torch:
            return sum(4 * matrix.outputs * matrix.inputs for matrix in self._program.matrices)
        return self.packed.bytes

    def map_cached(self, cache: DiskCache, digest: str, host: Host) -> bool:
        """Maps them from the cache, packing them there first if need be. False if it cannot."""
        if not self.in_torch:
            self._is_mapped = self.packed.load_cached(cache, digest, host.cpus[0])
        return self._is_mapped

    def start_backend(self, host: Host, cache: DiskCache) -> Backend:
        """Reads them, unless they are mapped, and gives the host's CPUs to the back end."""
        return self.start_backends({"": self._program}, host, cache)[""]

    def start_backends(
        self, programs: Mapping[str, Program], host: Host, cache: DiskCache
    ) -> dict[str, Backend]:
        """Does the same for several programs, whose matrices are all among these weights."""
        if self.in_torch:
            backend_type = _TORCH_BACKENDS[self._kernels]
            host.compute_in_torch()
            source = self.packed.source
            return {name: backend_type(p, source, self._precision) for name, p in programs.items()}
        if not self._is_mapped:
            self.packed.load_private()
        host.compute_in_pool()
        crossovers = find_crossovers(self.packed.formats.values(), self._kernels, cache)
        return {
            name: NativeBackend(program, self.packed, self._kernels, host.pool, crossovers)
            for name, program in programs.items()
        }


def tower_weights(kernels: str, model: OpenedModel) -> CpuWeights | None:
    """A tower is packed apart, so that a prefill node shares the rest with decode nodes."""
    tower = model.tower
    return CpuWeights(kernels, tower.joined, model.source, tower.precision) if tower else None


def choose_cpu_kernels(wanted: str, model: OpenedModel, host: Host) -> str:
    """Returns the fastest kernels that compute the model's ops rightly. `wanted` is --kernels."""
    if wanted == ipex.IPEX:
        if model.has_int8_kv:
            raise SetupError("--kernels ipex cannot read --kv-cache-dtype int8. Drop one of them.")
        ipex.check_installed(model.precision)
        return wanted

    def fault_of(build: str) -> str | None:
        kernels = CpuKernels(build, host.pool)
        kv_dtype = model.cache_spec.dtype
        return first_fault(kernels, model.program, model.source, model.precision.on_cpu(), kv_dtype)

    with host.one_torch_thread():
        head_dims = [shape.dim for shape in model.program.shapes]
        return choose_kernels(wanted, _native.builds(), head_dims, fault_of)


def log_choices(kernels: str, cpus: str, cache_spec: CacheSpec, budget: KvBudget) -> None:
    log.info(
        "Kernels %s on CPUs %s. KV cache %s (%s tokens), max model length %s",
        kernels,
        cpus,
        format_size(budget.tokens * cache_spec.full_token_bytes),
        f"{budget.tokens:,}",
        f"{budget.max_model_len:,}",
    )
    log_states(budget)
