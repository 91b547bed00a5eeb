"""Runs a few ops on a native build and on the reference."""

import functools
import os

import pytest
import torch

from engine.backends.cpu import _native
from engine.backends.cpu.backend import NativeBackend
from engine.backends.cpu.crossovers import NEVER
from engine.backends.cpu.packed_model import PackedModel
from engine.backends.cpu.threads import start_pool
from engine.backends.reference.interpreter import Interpreter
from engine.graph.backend import Capacity, run_whole
from engine.graph.batch import Batch, Entry
from engine.graph.recorder import Ops
from engine.kv.int8_rows import SCALE_BYTES
from engine.weights.formats.format import WeightFormat
from engine.weights.formats.precision import Precision
from engine.weights.sources.source import RandomWeights

BUILDS = _native.builds()
FLOAT32 = Precision("float32")
PRECISIONS = {
    format: Precision("bfloat16").holding(format)
    if format.is_quantized
    else Precision(format.value)
    for format in WeightFormat
}
# Crossovers that send any number of rows to one method.
both_methods = pytest.mark.parametrize("crossover", [NEVER, 0], ids=["few", "many"])
every_build = pytest.mark.parametrize("build", BUILDS)


def slow_but(values, quick):
    """Returns `values` as parameters, of which only those in `quick` run in the quick tier."""
    assert all(each in values for each in quick)
    return [pytest.param(each, marks=() if each in quick else pytest.mark.slow) for each in values]


# In the quick tier, weights/test_gguf.py puts each of GGUF's types through every build.
_QUICK_FORMATS = [each for each in PRECISIONS if not each.is_blocks]
every_format = pytest.mark.parametrize("format", slow_but(PRECISIONS, _QUICK_FORMATS), ids=str)
# For costly tests. The self-check's tests put every op through every build in the quick tier.
fastest_build_first = pytest.mark.parametrize("build", slow_but(BUILDS, BUILDS[:1]))


class UnevenColumns(RandomWeights):
    """Each matrix has columns of its own sizes, from a half to twice the usual."""

    def read(self, name, shape):
        weight = super().read(name, shape)
        return weight * super().read(f"{name} columns", shape[-1:]).square().clamp(0.5, 2)


def one_op(record, *widths, kv_heads=1, head_dim=16):
    ops = Ops(layers=2, kv_heads=kv_heads, head_dim=head_dim)
    return ops.finish(record(ops, *map(ops.input, widths)))


def has_bf16_products(build):
    return "bf16" in build or "amx" in build


@functools.cache
def shared_pool():
    # Three threads whatever the machine, so that work is really shared out.
    return start_pool([min(os.sched_getaffinity(0))] * 3, pin=False)


def make_backend(build, program, precision=FLOAT32, source=None, pool=None, crossover=None):
    source = source or RandomWeights()
    if build == "reference":
        return Interpreter(program, source, precision)
    weights = PackedModel(program, source, precision)
    weights.load_private()
    crossovers = None if crossover is None else dict.fromkeys(WeightFormat, crossover)
    return NativeBackend(program, weights, build, pool or shared_pool(), crossovers)


def blank_kv(program, units, dtype=torch.float32, positions=32):
    """NaN throughout, so that a kernel that uses an unwritten position is found out."""
    shape = (units, program.layers, program.kv_heads, 2, positions, program.head_dim)
    if dtype == torch.int8:  # a scale of all ones is NaN
        return torch.full((*shape[:-1], shape[-1] + SCALE_BYTES), -1, dtype=dtype)
    return torch.full(shape, torch.nan, dtype=dtype)


def run(build, program, inputs, batch=None, kv=None, precision=FLOAT32, **options):
    """Returns the program's output. By default the rows are one sequence."""
    if batch is None:
        batch = Batch([Entry([0] * len(inputs[0]), 0, [0] * (len(inputs[0]) // 32 + 1))])
    if kv is None:
        kv = blank_kv(program, 1)
    backend = make_backend(build, program, precision, **options)
    rows, samples = len(batch), len(batch.sample_rows)
    workspace = backend.workspace(Capacity(rows, rows, len(batch.firsts), samples))
    for value, data in zip(program.inputs, inputs, strict=True):
        workspace.view(value).copy_(data)
    run_whole(backend, workspace, batch, kv)
    return workspace.view(program.output).clone()


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


class GivenWeights(RandomWeights):
    def __init__(self, **tensors):
        self.tensors = tensors

    def read(self, name, shape):
        return self.tensors[name] if name in self.tensors else super().read(name, shape)


def awkward_rows(width):
    """Returns rows that take sums of small integers to their limits."""
    place = torch.arange(width)
    patterns = [torch.ones(width), -torch.ones(width), torch.zeros(width)]
    patterns += [(place % period < on).float() for period in (4, 16, 64) for on in (1, 2, 4)]
    patterns += [(place // run % 2 * 2 - 1).float() for run in (1, 2, 4, 16)]
    rows = torch.stack(patterns)
    return torch.cat([rows, -rows + 0.1 * randn(*rows.shape), randn(16, width) ** 3])
