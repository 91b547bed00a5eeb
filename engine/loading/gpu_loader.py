"""From settings to a model that is ready to run on a GPU."""

import dataclasses
import logging
import os
import time
from dataclasses import dataclass

import torch

from engine.backends.cpu.threads import start_pool
from engine.backends.gpu.backend import GpuBackend
from engine.backends.gpu.device import Device
from engine.backends.gpu.weights import weight_bytes
from engine.devices.choice import unusable
from engine.devices.diagnosis import why_unusable
from engine.graph.backend import Capacity, run_whole
from engine.graph.batch import NO_TOKEN, Batch, Entry, SamplingParams
from engine.kv.on_device import FP8, DeviceKv
from engine.kv.shape import KvShape
from engine.loading.gpu_budget import GpuMemory, plan_gpu_budget, staging_blocks
from engine.loading.kernel_sets import GpuKernels
from engine.loading.kv_budget import KvBudget, plan_budget, size
from engine.loading.loader import Engine
from engine.loading.opened_model import OpenedModel
from engine.loading.self_check import first_fault
from engine.settings import GPU_KERNELS, DeviceSettings
from engine.speed import Speedometer, first_guess
from kvrelay.internal.errors import SetupError
from kvrelay.internal.host.cgroup import free_memory_bytes
from kvrelay.internal.scheduling.prefix_keys import BLOCK_TOKENS

log = logging.getLogger(__name__)

# Enough that a step is bound by arithmetic, and not by the reading of the weights.
_CALIBRATION_TOKENS = 512
_CHECK_THE_CARD = "Run `kvrelay doctor` and update the driver, or use --device cpu."


@dataclass(frozen=True)
class GpuEngine(Engine):
    """`kv_shape` is that of the wire and of staging, and `pool` is one idle thread."""

    backend: GpuBackend
    pool_shape: KvShape
    staging_blocks: int

    @property
    def device(self) -> str:
        return self.backend.device.kind

    def progress(self) -> int:
        return self.backend.progress

    def check_health(self) -> None:
        _Trial(self.backend, self.pool_shape, BLOCK_TOKENS).seconds(BLOCK_TOKENS)


def load_gpu_engine(settings: DeviceSettings, capacity: Capacity) -> GpuEngine:
    """`capacity` is that of the one workspace which the caller will make."""
    device = open_device(settings)
    model = in_a_type_of(device, OpenedModel.of(settings), settings.dtype)
    config, program, precision = model.config, model.program, model.precision
    shape = pool_shape(settings, model.kv_shape)
    memory = GpuMemory(*device.memory(), device.largest_tensor())

    def budget_beside(taken: int) -> KvBudget:
        limit, token_bytes = config.max_positions, shape.token_bytes
        if device.kind == "cpu":
            return plan_budget(settings, limit, token_bytes, taken, free_memory_bytes())
        return plan_gpu_budget(settings, limit, token_bytes, taken, memory)

    weights = weight_bytes(program, precision, model.source)
    budget_beside(weights)  # refuses now what would fail after minutes
    kernels = _choose_kernels(settings, device, model, shape)
    eager = settings.enforce_eager
    graphs = kernels == "triton" and (device.graphs_by_default if eager is None else not eager)
    log.info("Loading %s of weights onto %s", size(weights), device.name)
    fingerprint = model.fingerprint()
    backend = GpuBackend(program, model.source, precision, device, kernels=kernels, graphs=graphs)
    torch.set_num_threads(1)  # the host's cores are for prefill
    pool = start_pool(sorted(os.sched_getaffinity(0))[:1], pin=False)
    speed = _calibrate(backend, shape, min(_CALIBRATION_TOKENS, capacity.rows))

    if device.kind != "cpu":  # as they really are, and others may have taken memory meanwhile
        weights = device.held_bytes()
        memory = memory._replace(free=device.memory()[0] + weights)
    budget = budget_beside(weights + backend.workspace_bytes(capacity))
    wire_bytes = model.kv_shape.token_bytes
    free_on_host = free_memory_bytes()
    staging = staging_blocks(settings, budget, wire_bytes, free_on_host, memory.largest_tensor)
    log.info(
        "Kernels %s on %s, %s graphs. KV cache %s (%s tokens), max model length %s. "
        "Staging %s (%s tokens)",
        kernels,
        device.name,
        "with" if graphs else "without",
        size(budget.tokens * shape.token_bytes),
        f"{budget.tokens:,}",
        f"{budget.max_model_len:,}",
        size(staging * BLOCK_TOKENS * wire_bytes),
        f"{staging * BLOCK_TOKENS:,}",
    )
    return GpuEngine(
        config, backend, pool, model.kv_shape, budget, speed, fingerprint, None, shape, staging
    )


def open_device(settings: DeviceSettings) -> Device:
    assert settings.device != "auto", "choose_device comes first"
    if settings.kernels not in ("auto", *GPU_KERNELS):
        raise SetupError(
            f"--kernels {settings.kernels} cannot run on a GPU. These can: auto, triton, torch."
        )
    if settings.device != "cpu" and (problem := why_unusable(settings.device)):
        raise unusable(settings.device, problem)
    return Device(settings.device)


def pool_shape(settings: DeviceSettings, wire: KvShape) -> KvShape:
    return dataclasses.replace(wire, dtype=FP8) if settings.kv_cache_dtype == "fp8" else wire


def in_a_type_of(device: Device, model: OpenedModel, asked: str) -> OpenedModel:
    """The model in a type that the card can multiply. `asked` is --dtype."""
    if model.precision.dtype != "bfloat16" or device.has_bfloat16:
        return model
    dtype = "float32" if model.config.overflows_float16 else "float16"
    if asked != "auto":
        raise SetupError(f"The {device.name} has no bfloat16 products. Use --dtype {dtype}.")
    log.info("Using %s, since the %s has no bfloat16 products", dtype, device.name)
    return dataclasses.replace(model, precision=dataclasses.replace(model.precision, dtype=dtype))


def _choose_kernels(
    settings: DeviceSettings, device: Device, model: OpenedModel, shape: KvShape
) -> str:
    """The fastest that agree with the reference."""
    if device.kind == "cpu":  # its tests are the interpreter's check
        return settings.kernels
    log.info("Compiling and checking the kernels")
    if settings.kernels != "torch":
        if not (fault := _first_fault("triton", device, model, shape)):
            return "triton"
        if settings.kernels == "triton":
            raise SetupError(f"Cannot use --kernels triton. {fault}")
        log.warning("Trying slower PyTorch ops on the GPU. See `kvrelay doctor`. %s", fault)
    if fault := _first_fault("torch", device, model, shape):
        raise SetupError(
            f"PyTorch's ops are wrong on the {device.name}. {fault}. {_CHECK_THE_CARD}"
        )
    return "torch"


def _first_fault(kernels: str, device: Device, model: OpenedModel, shape: KvShape) -> str | None:
    """Checks the model's ops, and a product of the model's own size."""
    weight = model.program.calls("linear")[0].args["weight"]
    product = (weight.outputs, weight.inputs)
    kernel_set = GpuKernels(kernels, device)
    return first_fault(
        kernel_set, model.program, model.source, model.precision, shape.dtype, product
    )


def _calibrate(backend: GpuBackend, shape: KvShape, count: int) -> Speedometer:
    trial = _Trial(backend, shape, count)
    one, many = (min(trial.seconds(tokens) for _ in range(3)) for tokens in (1, count))
    return Speedometer(first_guess(backend.program, backend.plan, one, many, count), lambda: 1)


class _Trial:
    """Runs plain prompts of up to `count` tokens, in a cache of its own."""

    def __init__(self, backend: GpuBackend, shape: KvShape, count: int) -> None:
        self._backend = backend
        self._cache = DeviceKv(shape, -(-count // BLOCK_TOKENS), backend.device)
        self._workspace = backend.workspace(Capacity(count, count, sequences=1, samples=1))

    def seconds(self, tokens: int) -> float:
        """Refuses the card if the logits are not finite."""
        backend, cache, started = self._backend, self._cache, time.perf_counter()
        vocabulary = backend.program.output.width  # equal tokens would choose the same experts
        prompt = [n % vocabulary for n in range(tokens)]
        batch = Batch([Entry(prompt, 0, range(cache.blocks), SamplingParams())])
        run_whole(backend, self._workspace, batch, cache.tensor)
        if NO_TOKEN in batch.sampled:
            raise SetupError(
                f"The {backend.device.name} gives logits that are not finite for a plain prompt. "
                f"If the type is float16, try another --dtype. {_CHECK_THE_CARD}"
            )
        return time.perf_counter() - started
