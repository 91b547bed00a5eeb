"""Loads a model onto a GPU."""

import dataclasses
import logging
import time

from engine.backends.gpu.backend import GpuBackend
from engine.backends.gpu.device import Device
from engine.backends.gpu.paged_kv import FP8, DeviceKv
from engine.backends.gpu.weights import weight_bytes
from engine.devices.choice import unusable
from engine.devices.diagnosis import why_unusable
from engine.graph.backend import Backend, Capacity, run_whole
from engine.graph.batch import NO_TOKEN, Entry, SamplingParams
from engine.kv.spec import CacheSpec
from engine.kv.states import trial_batch
from engine.loading.gpu_budget import GpuMemory, plan_gpu_budget, staging_blocks
from engine.loading.host import Host
from engine.loading.kernel_sets import GpuKernels
from engine.loading.kv_budget import KvBudget, log_states
from engine.loading.loaded_model import OnGpu
from engine.loading.opened_model import OpenedModel
from engine.loading.self_check import first_fault
from engine.loading.targets.protocol import CachePlan
from engine.settings import GPU_KERNELS, DeviceSettings
from engine.speed import Speedometer, first_guess
from kvrelay.internal.errors import SetupError
from kvrelay.internal.host.cgroup import free_memory_bytes
from kvrelay.internal.scheduling.prefix_keys import BLOCK_TOKENS
from kvrelay.internal.units import format_size

log = logging.getLogger(__name__)

# Enough that a step is bound by arithmetic, and not by the reading of the weights.
_CALIBRATION_TOKENS = 512
_CHECK_THE_CARD = "Run `kvrelay doctor` and update the driver, or use --device cpu."


class GpuTarget:
    def __init__(self, settings: DeviceSettings, capacity: Capacity) -> None:
        """`capacity` is that of the one workspace which the node will make."""
        self._settings = settings
        self._capacity = capacity
        self._device = open_device(settings)
        self.model = in_a_type_of(self._device, OpenedModel.of(settings), settings.dtype)
        # A GPU's node lends and claims nothing, and it leaves its threads to the system.
        alone = dataclasses.replace(
            settings, borrow_cpus=None, core_marks=None, claims_dir=None, pin_threads=False
        )
        self.host = Host(alone)
        self._pool_spec = pool_spec(settings, self.model.cache_spec)
        self._memory = GpuMemory(*self._device.memory(), self._device.largest_tensor())
        self._weight_bytes = weight_bytes(
            self.model.program, self.model.precision, self.model.source
        )

    def check_fit(self) -> None:
        self._budget_beside(self._weight_bytes, self._memory)

    def load_weights(self) -> Backend:
        self._backend = start_backend(self._settings, self._device, self.model, self._pool_spec)
        self.host.compute_elsewhere()
        return self._backend

    def calibrate(self, backend: Backend) -> Speedometer:
        return time_steps(backend, self._device, self._pool_spec, self._capacity.rows)

    def plan_cache(self) -> CachePlan:
        backend = self._backend
        device = self._device
        # Measured again, for the weights' true size, and since others may have taken memory.
        weights = device.held_bytes()
        memory = self._memory._replace(free=device.memory()[0] + weights)
        budget = self._budget_beside(weights + backend.workspace_bytes(self._capacity), memory)
        wire_bytes = self.model.cache_spec.full_token_bytes
        staging = staging_blocks(
            self._settings, budget, wire_bytes, free_memory_bytes(), memory.largest_tensor
        )
        log.info(
            "Kernels %s on %s, %s graphs. KV cache %s (%s tokens), max model length %s. "
            "Staging %s (%s tokens)",
            backend.name,
            device.name,
            "with" if backend.graphs else "without",
            format_size(budget.tokens * self._pool_spec.full_token_bytes),
            f"{budget.tokens:,}",
            f"{budget.max_model_len:,}",
            format_size(staging * BLOCK_TOKENS * wire_bytes),
            f"{staging * BLOCK_TOKENS:,}",
        )
        log_states(budget)
        gpu = OnGpu(device, self._pool_spec, staging, lambda: backend.progress, self._check_health)
        return CachePlan(self.model.cache_spec, budget, gpu)

    def _budget_beside(self, taken: int, memory: GpuMemory) -> KvBudget:
        limit = self.model.config.max_positions
        return plan_gpu_budget(self._settings, limit, self._pool_spec, taken, memory)

    def _check_health(self) -> None:
        _Trial(self._backend, self._device, self._pool_spec, BLOCK_TOKENS).seconds(BLOCK_TOKENS)


def open_device(settings: DeviceSettings) -> Device:
    """Opens the card, or raises SetupError with the reason why it cannot be used."""
    kind = settings.device
    assert kind == "cuda" or kind == "xpu", "choose_device comes first"
    if settings.kernels not in ("auto", *GPU_KERNELS):
        raise SetupError(
            f"--kernels {settings.kernels} cannot run on a GPU. These can: auto, triton, torch."
        )
    problem = why_unusable(kind)
    if problem:
        raise unusable(kind, problem)
    return Device(kind)


def pool_spec(settings: DeviceSettings, wire: CacheSpec) -> CacheSpec:
    """Returns the spec of the cache on the card."""
    return dataclasses.replace(wire, dtype=FP8) if settings.kv_cache_dtype == "fp8" else wire


def in_a_type_of(device: Device, model: OpenedModel, asked: str) -> OpenedModel:
    """Returns the model in a type that the card can multiply. `asked` is --dtype."""
    if model.precision.dtype != "bfloat16" or device.has_bfloat16:
        return model
    dtype = "float32" if model.config.overflows_float16 else "float16"
    if asked != "auto":
        raise SetupError(f"The {device.name} has no bfloat16 products. Use --dtype {dtype}.")
    log.info("Using %s, since the %s has no bfloat16 products", dtype, device.name)
    return dataclasses.replace(model, precision=dataclasses.replace(model.precision, dtype=dtype))


def start_backend(
    settings: DeviceSettings, device: Device, model: OpenedModel, spec: CacheSpec
) -> GpuBackend:
    """Checks the kernels, and uploads the weights. `spec` is that of the cache on the card."""
    kernels = _choose_kernels(settings, device, model, spec)
    eager = settings.enforce_eager
    graphs = device.graphs_by_default if eager is None else not eager
    size = weight_bytes(model.program, model.precision, model.source)
    log.info("Loading %s of weights onto %s", format_size(size), device.name)
    backend = GpuBackend(
        model.program, model.source, model.precision, device, kernels=kernels, graphs=graphs
    )
    if kernels == "triton" and backend.plain_ops:
        log.warning(
            "Triton has no kernel for this model's %s. Slower PyTorch ops serve there, and steps "
            "are not captured as graphs.",
            ", ".join(backend.plain_ops),
        )
    return backend


def time_steps(backend: Backend, device: Device, spec: CacheSpec, max_rows: int) -> Speedometer:
    """Times a step of one token and a step of many, each at its best."""
    count = min(_CALIBRATION_TOKENS, max_rows)
    trial = _Trial(backend, device, spec, count)
    one, many = (min(trial.seconds(tokens) for _ in range(3)) for tokens in (1, count))
    return Speedometer(first_guess(backend.program, backend.plan, one, many, count), lambda: 1)


def _choose_kernels(
    settings: DeviceSettings, device: Device, model: OpenedModel, spec: CacheSpec
) -> str:
    """Returns the fastest kernels that agree with the reference: triton or torch."""
    log.info("Compiling and checking the kernels")
    if settings.kernels != "torch":
        fault = _first_fault("triton", device, model, spec)
        if not fault:
            return "triton"
        if settings.kernels == "triton":
            raise SetupError(f"Cannot use --kernels triton. {fault}")
        log.warning("Trying slower PyTorch ops on the GPU. See `kvrelay doctor`. %s", fault)
    fault = _first_fault("torch", device, model, spec)
    if fault:
        raise SetupError(
            f"PyTorch's ops are wrong on the {device.name}. {fault}. {_CHECK_THE_CARD}"
        )
    return "torch"


def _first_fault(kernels: str, device: Device, model: OpenedModel, spec: CacheSpec) -> str | None:
    """Checks the model's ops, and a product of the model's own size."""
    weight = model.program.calls("linear")[0].args["weight"]
    product = (weight.outputs, weight.inputs)
    kernel_set = GpuKernels(kernels, device)
    return first_fault(
        kernel_set, model.program, model.source, model.precision, spec.dtype, product
    )


class _Trial:
    """Runs plain prompts of up to `count` tokens, in a cache of its own."""

    def __init__(self, backend: Backend, device: Device, spec: CacheSpec, count: int) -> None:
        self._backend = backend
        self._device = device
        self._cache = DeviceKv(spec.without_windows(), -(-count // BLOCK_TOKENS), device)
        self._workspace = backend.workspace(Capacity(count, count, sequences=1, samples=1))

    def seconds(self, tokens: int) -> float:
        """Times one prompt. Raises SetupError if its logits are not finite."""
        started = time.perf_counter()
        vocabulary = self._backend.program.output.width
        # Different tokens, since equal ones would all choose the same experts.
        prompt = [n % vocabulary for n in range(tokens)]
        entry = Entry(prompt, 0, range(self._cache.num_pages), SamplingParams())
        batch = trial_batch(self._cache.spec.layout, entry, self._cache.tensor.device)
        run_whole(self._backend, self._workspace, batch, self._cache.tensor)
        if NO_TOKEN in batch.sampled:
            raise SetupError(
                f"The {self._device.name} gives logits that are not finite for a plain prompt. "
                f"If the type is float16, try another --dtype. {_CHECK_THE_CARD}"
            )
        return time.perf_counter() - started
