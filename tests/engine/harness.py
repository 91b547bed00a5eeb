"""Runs a few ops on a native build and on the reference."""

import functools
import os

import pytest
import torch

from engine.backends.cpu import _native
from engine.backends.cpu.backend import NativeBackend
from engine.backends.cpu.packed_model import PackedModel
from engine.backends.cpu.threads import start_pool
from engine.backends.reference.interpreter import Interpreter
from engine.graph.backend import Capacity, run_whole
from engine.graph.batch import Batch, Entry
from engine.graph.recorder import Ops
from engine.kv.int8_rows import SCALE_BYTES
from engine.weights.formats.precision import DTYPES, Precision
from engine.weights.sources.source import RandomWeights

BUILDS = _native.builds()
FLOAT32 = Precision("float32")
PRECISIONS = {name: Precision(name) for name in DTYPES}
PRECISIONS |= {name: Precision("bfloat16", name) for name in ("int8", "int4")}
ROTATED = Precision("bfloat16", "int8", rotated=True)
every_format = pytest.mark.parametrize("format", PRECISIONS)
every_build = pytest.mark.parametrize("build", BUILDS)


def slow_but(values, quick):
    """Returns `values` as parameters, of which only those in `quick` run in the quick tier."""
    assert all(each in values for each in quick)
    return [pytest.param(each, marks=() if each in quick else pytest.mark.slow) for each in values]


# For costly tests. The self-check's tests put every op through every build in the quick tier.
fastest_build_first = pytest.mark.parametrize("build", slow_but(BUILDS, BUILDS[:1]))


def one_op(record, *widths, kv_heads=1, head_dim=16):
    ops = Ops(layers=2, kv_heads=kv_heads, head_dim=head_dim)
    return ops.finish(record(ops, *map(ops.input, widths)))


def has_bf16_products(build):
    return "bf16" in build or "amx" in build


@functools.cache
def shared_pool():
    # Three threads whatever the machine, so that work is really shared out.
    return start_pool([min(os.sched_getaffinity(0))] * 3, pin=False)


def make_backend(build, program, precision=FLOAT32, source=None, pool=None):
    source = source or RandomWeights()
    if build == "reference":
        return Interpreter(program, source, precision)
    weights = PackedModel(program, source, precision)
    weights.load_private()
    return NativeBackend(program, weights, build, pool or shared_pool())


def blank_kv(program, units, dtype=torch.float32, positions=32):
    """NaN throughout, so that a kernel that uses an unwritten position is found out."""
    shape = (units, program.layers, program.kv_heads, 2, positions, program.head_dim)
    if dtype == torch.int8:  # a scale of all ones is NaN
        return torch.full((*shape[:-1], shape[-1] + SCALE_BYTES), -1, dtype=dtype)
    return torch.full(shape, torch.nan, dtype=dtype)


def run(build, program, inputs, batch=None, kv=None, precision=FLOAT32, pool=None):
    """Returns the program's output. By default the rows are one sequence."""
    if batch is None:
        batch = Batch([Entry([0] * len(inputs[0]), 0, [0] * (len(inputs[0]) // 32 + 1))])
    if kv is None:
        kv = blank_kv(program, 1)
    backend = make_backend(build, program, precision, pool=pool)
    rows, samples = len(batch), len(batch.sample_rows)
    workspace = backend.workspace(Capacity(rows, rows, len(batch.firsts), samples))
    for value, data in zip(program.inputs, inputs, strict=True):
        workspace.view(value).copy_(data)
    run_whole(backend, workspace, batch, kv)
    return workspace.view(program.output).clone()


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))
