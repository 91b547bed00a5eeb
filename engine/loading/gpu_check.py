"""Checks each kernel against the reference, to catch a bad driver or compiler."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from engine.backends.gpu.backend import GpuBackend
from engine.backends.gpu.device import Device
from engine.backends.reference.interpreter import Interpreter
from engine.graph.backend import Backend, Capacity, run_whole
from engine.graph.batch import Batch, Entry, SamplingParams
from engine.graph.program import Experts, Matrix, Program, Value, Vector
from engine.graph.recorder import Ops
from engine.weights.formats.precision import DTYPES, Precision
from engine.weights.sources.source import RandomWeights
from kvrelay.internal.scheduling.prefix_keys import BLOCK_TOKENS

# Of a row's norm, by the type of products. A wrong kernel is off by about 1.
TOLERANCES = {"float32": 1e-4, "float16": 3e-3, "bfloat16": 2e-2}
_WIDTH, _KV_HEADS, _GROUP = 128, 2, 3
# A prompt beside a live stream, and then one stream: they reach every kernel.
_BATCHES = (
    [
        Entry(range(19), 20, [3, 1], SamplingParams(0.9, 0.6, 1), 4),
        Entry([7], 99, [4, 0, 2, 5], SamplingParams(1.0)),
    ],
    [Entry([5], 100, [4, 0, 2, 5], SamplingParams())],
)
_LARGE_BATCHES = ([Entry([0] * 512, 0, range(512 // BLOCK_TOKENS))], [Entry([0], 0, [0])])


class Check(NamedTuple):
    name: str
    error: float  # of the worst row, as a share of its norm
    tolerance: float
    failure: str | None = None  # if it could not run

    @property
    def passed(self) -> bool:
        return self.failure is None and self.error <= self.tolerance


def check_kernels(
    device: Device,
    kernels: str = "triton",
    head_dim: int = 128,
    precision: Precision = Precision("bfloat16"),  # noqa: B008 (it is frozen)
    kv_dtype: torch.dtype | None = None,
    product: tuple[int, int] | None = None,
) -> Iterator[Check]:
    def make(program: Program) -> Backend:
        return GpuBackend(program, RandomWeights(), precision, device, kernels=kernels)

    tolerance = TOLERANCES[precision.dtype]
    return check_backend(make, device.torch, precision, tolerance, head_dim, kv_dtype, product)


def check_backend(
    make: Callable[[Program], Backend],
    device: torch.device,
    precision: Precision,
    tolerance: float,
    head_dim: int = 128,
    kv_dtype: torch.dtype | None = None,
    product: tuple[int, int] | None = None,
) -> Iterator[Check]:
    """`make` gives any back end, over RandomWeights in this precision.

    `product` is the outputs and inputs of a large matrix to try too: some drivers multiply small
    matrices rightly, and give NaN from 512 by 512.
    """
    kv_dtype = kv_dtype or DTYPES[precision.dtype]
    cases = [(name, record, _BATCHES) for name, record in _cases(head_dim).items()]
    if product:
        cases.append(("large linear", partial(_linear, *product), _LARGE_BATCHES))
    for name, record, batches in cases:
        ops = Ops(1, _KV_HEADS, head_dim)
        program = ops.finish(record(ops))
        try:
            expected = Interpreter(program, RandomWeights(), precision)
            worst = disagreement(make(program), device, expected, batches, kv_dtype)
            yield Check(name, worst, tolerance)
        except Exception as error:  # compilers and drivers raise anything
            yield Check(name, torch.inf, tolerance, f"{type(error).__name__}: {error}")


def disagreement(
    backend: Backend,
    device: torch.device,
    expected: Backend,
    batches: Sequence[list[Entry]],
    kv_dtype: torch.dtype,
) -> float:
    """On random inputs and a random cache. It is infinite if the two draw different tokens."""
    ours, our_tokens = _results(backend, batches, kv_dtype, device)
    theirs, their_tokens = _results(expected, batches, kv_dtype, torch.device("cpu"))
    errors = (ours - theirs).norm(dim=1) / theirs.norm(dim=1)
    return float(errors.nan_to_num(torch.inf).max()) if our_tokens == their_tokens else torch.inf


def _results(
    backend: Backend, batches: Sequence[list[Entry]], kv_dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, list[int]]:
    program, generator = backend.program, torch.Generator().manual_seed(0)
    pages = 1 + max(page for entries in batches for entry in entries for page in entry.table)
    shape = (pages, program.layers, program.kv_heads, 2, BLOCK_TOKENS, program.head_dim)
    kv = torch.randn(shape, generator=generator).to(kv_dtype).to(device)
    most = max(len(Batch(entries)) for entries in batches)
    workspace = backend.workspace(Capacity(most, most, max(map(len, batches)), most))
    outputs, tokens = [], []
    for batch in map(Batch, batches):
        for value in program.inputs:
            workspace.view(value).copy_(torch.randn(most, value.width, generator=generator))
        run_whole(backend, workspace, batch, kv)
        rows = len(batch.sample_rows) if _samples(program) else len(batch)
        outputs.append(workspace.view(program.output)[:rows].to("cpu", copy=True))
        tokens += batch.sampled.tolist()
    return torch.cat(outputs), tokens


def _samples(program: Program) -> bool:
    return any(each.op == "sample_rows" for each in program.instructions)


def _linear(outputs: int, inputs: int, ops: Ops) -> Value:
    return ops.linear(ops.input(inputs), Matrix((("weight", outputs),), inputs))


def _cases(head_dim: int) -> dict[str, Callable[[Ops], Value]]:
    def matrix(name: str, outputs: int, inputs: int = _WIDTH) -> Matrix:
        return Matrix(((name, outputs),), inputs)

    def vector(size: int) -> Vector:
        return Vector((("vector", size),))

    def rope(ops: Ops) -> Value:
        angles = ops.rope_angles([0.8**i for i in range(head_dim // 2)])
        return ops.rope(ops.input(_KV_HEADS * head_dim), angles)

    def attention(ops: Ops, window: int) -> Value:
        size = _KV_HEADS * head_dim
        queries, keys, values = ops.input((_GROUP + 2) * size).split(_GROUP * size, size, size)
        ops.store_kv(keys, values, 0)
        return ops.attention(queries, 0, head_dim**-0.5, window)

    def experts(ops: Ops) -> Value:
        gate_up = Experts(tuple(matrix(f"gate_up.{e}", 64) for e in range(3)))
        down = Experts(tuple(matrix(f"down.{e}", 32, 32) for e in range(3)))
        return ops.experts(ops.input(_WIDTH), ops.route(ops.input(3), 2, True), gate_up, down)

    def sample(ops: Ops) -> Value:
        ops.sample(logits := ops.sample_rows(ops.input(300)))
        return logits

    return {
        "embed": lambda ops: ops.embed(matrix("table", 20)),
        "rms_norm": lambda ops: ops.rms_norm(ops.input(_WIDTH), vector(_WIDTH), 1e-5),
        "linear": lambda ops: ops.linear(
            ops.input(_WIDTH), matrix("weight", 48), vector(48), ops.input(48)
        ),
        "silu_mul": lambda ops: ops.silu_mul(ops.input(_WIDTH), ops.input(_WIDTH)),
        "gelu_mul": lambda ops: ops.gelu_mul(ops.input(_WIDTH), ops.input(_WIDTH)),
        "rope": rope,
        "attention": lambda ops: attention(ops, 0),
        "windowed attention": lambda ops: attention(ops, 24),
        "experts": experts,
        "sample": sample,
    }
