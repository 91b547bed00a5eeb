"""From settings to a model that is ready to run on the CPU."""

import logging
import os
import time
from dataclasses import dataclass
from functools import partial

import torch

from engine.backends.cpu import _native
from engine.backends.cpu.backend import NativeBackend
from engine.backends.cpu.packed_model import PackedModel, precision_on
from engine.backends.cpu.threads import start_pool
from engine.backends.reference import ipex
from engine.backends.reference.interpreter import Interpreter
from engine.graph.backend import Backend, Capacity, run_whole
from engine.graph.batch import Batch, Entry, SamplingParams
from engine.graph.program import Program
from engine.kv.paged import PagedKv
from engine.kv.shape import KvShape
from engine.loading.kernel_sets import CpuKernels
from engine.loading.kv_budget import KvBudget, plan_budget, size
from engine.loading.memory_claim import claim_budget
from engine.loading.opened_model import OpenedModel
from engine.loading.selection import REFERENCE, choose_kernels
from engine.loading.self_check import first_fault
from engine.models.config import ModelConfig
from engine.settings import EngineSettings
from engine.speed import Speedometer, first_guess
from engine.weights.formats.precision import Precision
from kvrelay.internal.host.cgroup import free_memory_bytes
from kvrelay.internal.host.claims import Claims
from kvrelay.internal.host.cpus import CpuList
from kvrelay.internal.scheduling.prefix_keys import BLOCK_TOKENS
from kvrelay.v1.common_pb2 import Fingerprint

log = logging.getLogger(__name__)

_CALIBRATION_TOKENS = 2 * BLOCK_TOKENS
ON_TORCH = {REFERENCE: Interpreter, ipex.IPEX: ipex.IpexBackend}


@dataclass(frozen=True)
class Engine:
    config: ModelConfig
    backend: Backend
    pool: _native.Pool
    kv_shape: KvShape
    budget: KvBudget
    speed: Speedometer
    fingerprint: Fingerprint
    claims: Claims | None  # its claim on memory lasts as long as this does

    @property
    def device(self) -> str:
        return "cpu"

    def check_health(self) -> None:
        """Raises if the device now gets a plain prompt wrong. A CPU is trusted."""

    def progress(self) -> int:
        """Changes all through a step, however long that is."""
        if self.backend.name in ON_TORCH:  # torch counts nothing, but does not spin for long
            return int(time.process_time())
        return self.pool.progress()


def load_engine(settings: EngineSettings) -> Engine:
    model = OpenedModel.of(settings)
    config, program, source = model.config, model.program, model.source
    kv_shape = model.kv_shape

    cpus = settings.cpus or CpuList(sorted(os.sched_getaffinity(0)))
    pool = start_threads(settings, cpus)
    kernels = choose_cpu_kernels(settings.kernels, model, pool)
    precision = precision_on(kernels, model.precision)
    packed = PackedModel(program, source, precision)

    free = settings.free_memory_bytes or free_memory_bytes()
    claims = Claims(settings.claims_dir, "memory") if settings.claims_dir else None

    def budget_beside(weight_bytes: int, shared_as: str | None = None) -> KvBudget:
        token_bytes = kv_shape.token_bytes
        plan = partial(plan_budget, settings, config.max_positions, token_bytes, weight_bytes, free)
        if not claims:
            return plan()
        return claim_budget(claims, plan, token_bytes, weight_bytes, shared_as)

    copy = packed.copy_name(str(model.checkpoint.folder), cpus[0])
    budget = budget_beside(packed.bytes * settings.weight_copies, shared_as=copy)
    log.info("Loading %s weights", " and ".join(sorted(set(packed.formats.values()))))
    fingerprint = model.fingerprint()
    if kernels in ON_TORCH:
        plain_bytes = sum(4 * matrix.outputs * matrix.inputs for matrix in program.matrices)
        budget = budget_beside(plain_bytes * settings.local_nodes)
    elif not packed.load_cached(model.cache, fingerprint.weights, cpus[0]):
        budget = budget_beside(packed.bytes * settings.local_nodes)
        packed.load_private()
    backend, pool = start_backend(kernels, program, packed, precision, cpus, pool)

    speed = calibrate(backend, kv_shape, pool)
    pool.rest()
    log_engine(kernels, str(cpus), kv_shape, budget)
    return Engine(config, backend, pool, kv_shape, budget, speed, fingerprint, claims)


def start_threads(settings: EngineSettings, cpus: CpuList) -> _native.Pool:
    """torch gets as many, since it packs the weights."""
    pool = start_pool(cpus, settings.borrow_cpus or (), settings.core_marks, settings.pin_threads)
    torch.set_num_threads(len(cpus))
    return pool


def start_backend(
    kernels: str,
    program: Program,
    packed: PackedModel,
    precision: Precision,
    cpus: CpuList,
    pool: _native.Pool,
) -> tuple[Backend, _native.Pool]:
    """Also returns the pool to go on with. For native kernels, `packed` must be loaded."""
    if kernels in ON_TORCH:
        # torch's threads would inherit a pinned caller's CPU.
        return ON_TORCH[kernels](program, packed.source, precision), start_pool(cpus[:1], pin=False)
    backend = NativeBackend(program, packed, kernels, pool)
    torch.set_num_threads(1)  # torch's own threads must not compete with the pool
    return backend, pool


def log_engine(kernels: str, cpus: str, kv_shape: KvShape, budget: KvBudget) -> None:
    log.info(
        "Kernels %s on CPUs %s. KV cache %s (%s tokens), max model length %s",
        kernels,
        cpus,
        size(budget.tokens * kv_shape.token_bytes),
        f"{budget.tokens:,}",
        f"{budget.max_model_len:,}",
    )


def choose_cpu_kernels(wanted: str, model: OpenedModel, pool: _native.Pool) -> str:
    if wanted == ipex.IPEX:
        ipex.check_installed(model.precision)
        return wanted

    def fault_of(build: str) -> str | None:
        return first_fault(CpuKernels(build, pool), model.program, model.source, model.precision)

    return choose_kernels(wanted, _native.builds(), model.program.head_dim, fault_of)


def calibrate(backend: Backend, kv_shape: KvShape, pool: _native.Pool) -> Speedometer:
    """Times two steps at their best: a node that looks slow gets no work to prove otherwise."""
    count, cache = _CALIBRATION_TOKENS, PagedKv(kv_shape, blocks=2)
    workspace = backend.workspace(Capacity(count, count, sequences=1, samples=1))

    def core_seconds(entry: Entry, within: float) -> float:
        times: list[float] = []
        deadline = time.perf_counter() + within
        while len(times) < 2 or (len(times) < 20 and time.perf_counter() < deadline):
            started, used, cores = time.perf_counter(), time.process_time(), pool.width()
            run_whole(backend, workspace, Batch([entry]), cache.tensor)
            on_the_clock = (time.perf_counter() - started) * max(cores, pool.width())
            # CPU time leaves out what other processes, which are starting too, took of the cores.
            times.append(min(on_the_clock, time.process_time() - used or on_the_clock))
        return min(times)

    one = core_seconds(Entry([0], 0, [0], SamplingParams()), within=0.1)
    # Different tokens, since equal ones would all choose the same experts.
    many = core_seconds(
        Entry([i % backend.program.output.width for i in range(count)], 0, [0, 1]), within=0.5
    )
    return Speedometer(first_guess(backend.program, backend.plan, one, many, count), pool.width)
