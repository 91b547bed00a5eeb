"""Estimates the time to a first token: a model's arithmetic, at rates timed on a sample of it."""

import time
from collections.abc import Iterator

import torch

from engine.graph.backend import Capacity, run_whole
from engine.graph.batch import Batch, Entry
from engine.graph.plan import Plan
from engine.graph.program import Matrix, Program
from engine.graph.recorder import Ops
from engine.kv.spec import CacheSpec
from engine.loading.kernel_sets import KernelSet
from engine.loading.opened_model import OpenedModel
from engine.speed import flops
from engine.weights.formats.precision import DTYPES, Precision
from kvrelay.internal.scheduling.prefix_keys import BLOCK_TOKENS
from kvrelay.internal.units import format_seconds
from launcher.doctor.formats import busiest_format
from launcher.doctor.report import Row
from router.mesh.routing.estimate import HANDOVER_SECONDS

# Bytes a second. The first is what a decode node assumes of a link that it has not measured.
_LINKS = {"on one host, or over 10 GbE": 1e9, "over 2.5 GbE": 2.5e9 / 8, "over 1 GbE": 1e9 / 8}
# The most rows, hidden size and past positions of a sample. A GPU needs more to be kept busy.
_CPU_SAMPLE = (384, 2048, 4096)
_GPU_SAMPLE = (2048, 4096, 8192)
_TIMED_SECONDS = 0.5


def prefill_seconds(kernels: KernelSet, model: OpenedModel, context: int) -> float:
    decoder = model.config.decoder
    heads = decoder.attentions[0]
    on_cpu = kernels.memory.type == "cpu"
    precision = model.precision.on_cpu() if on_cpu else model.precision
    precision = precision.holding(busiest_format(model, precision))
    rows, width, past = _CPU_SAMPLE if on_cpu else _GPU_SAMPLE
    rows = min(rows, context)
    width = min(width, decoder.hidden_size)
    first = min(past, (context - rows) // 2)  # an average row has half of the prompt before it

    attention = Ops(1, heads.kv_heads, heads.head_dim)
    mixed = attention.attention(attention.input(heads.heads * heads.head_dim), 0, 0.1)

    work = flops(model.program, Plan(model.program))
    linear_rate = linear_flops_a_second(kernels, precision, rows, width)
    attention_rate = _flops_a_second(kernels, attention.finish(mixed), precision, first, rows)
    return work.linear * context / linear_rate + work.squared * context**2 / attention_rate


def linear_flops_a_second(kernels: KernelSet, precision: Precision, rows: int, width: int) -> float:
    """Times a gated MLP of that width."""
    mlp = Ops(1, kv_heads=1, head_dim=64)
    both = mlp.linear(mlp.input(width), Matrix((("up", 6 * width),), width))
    hidden = mlp.silu_mul(*both.split(3 * width, 3 * width))
    down = mlp.linear(hidden, Matrix((("down", width),), 3 * width))
    return _flops_a_second(kernels, mlp.finish(down), precision, 0, rows)


def kv_share(program: Program, context: int) -> float:
    """Returns the share of a prompt's arithmetic that a prefill node does."""
    plan = Plan(program)
    whole = flops(program, plan).seconds(0, context)
    return flops(program, plan.without_shared_layers()).seconds(0, context) / whole


def routes(
    spec: CacheSpec, context: int, on_cpu: float, on_gpu: float | None, kv_share: float = 1
) -> Iterator[Row]:
    """`on_cpu` and `on_gpu` are the seconds that the prompt takes to compute there."""
    local, where = (on_cpu, "CPU") if on_gpu is None else (on_gpu, "GPU")
    yield Row(
        "Local", f"about {format_seconds(local)} on the {where}, during which streams slow down"
    )
    remote = on_cpu * kv_share
    for link, speed in _LINKS.items():
        transfer = (spec.bytes_for(context) + spec.state_bytes) / speed
        # As the router reckons: layers leave while later ones are computed.
        seconds = remote + max(transfer / spec.layers, transfer - remote) + HANDOVER_SECONDS
        bound = ", which the link decides" if transfer > remote else ""
        yield Row("From a prefill node", f"about {format_seconds(seconds)} {link}{bound}")


def _flops_a_second(
    kernels: KernelSet, program: Program, precision: Precision, first: int, rows: int
) -> float:
    backend = kernels.load(program, precision)
    pages = (first + rows) // BLOCK_TOKENS + 1
    workspace = backend.workspace(Capacity(rows, rows, sequences=1, samples=1))
    workspace.view(program.inputs[0]).normal_()
    shape = (pages, 1, program.kv_heads, 2, BLOCK_TOKENS, program.head_dim)
    kv = torch.randn(shape, dtype=DTYPES[precision.dtype], device=kernels.memory)
    batch = Batch([Entry([0] * rows, first, range(pages))])
    times = list[float]()
    while len(times) < 3 or sum(times[1:]) < _TIMED_SECONDS:  # the first may compile
        started = time.perf_counter()
        run_whole(backend, workspace, batch, kv)
        times.append(time.perf_counter() - started)
    return flops(program, backend.plan).seconds(first, first + rows) / min(times)
