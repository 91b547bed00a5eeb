"""Checks a kernel build against the reference on a tiny model, to catch a bad CPU or compiler."""

from typing import Any

import torch
from torch import Tensor

from engine.backends.cpu import _native
from engine.backends.cpu.backend import NativeBackend
from engine.backends.cpu.packed_model import PackedModel, precision_on
from engine.backends.reference.interpreter import Interpreter
from engine.graph.backend import Backend, Capacity, run_whole
from engine.graph.batch import Batch, Entry, SamplingParams
from engine.graph.program import Experts, Matrix, Program, Value, Vector
from engine.graph.recorder import Ops
from engine.kv.paged import PagedKv
from engine.kv.shape import KvShape
from engine.weights.formats.precision import DTYPES, Precision
from engine.weights.sources.source import RandomWeights

# Rounding activations to int8 costs the worst row up to 4%, and a wrong kernel about 100%.
_TOLERANCE = 0.15
# Steps that reach every path of linear and of attention: many rows, several, and one.
_STEP_ROWS = (131, 13, 1)
# Of the two widths, only the hidden one can be rotated.
_VOCABULARY, _WIDTH, _HIDDEN, _EXPERTS, _WINDOW = 200, 96, 256, 4, 40


def agrees_with_reference(
    build: str, pool: _native.Pool, served: Program, precision: Precision
) -> bool:
    program, precision = _miniature(served), precision_on(build, precision)
    weights = PackedModel(program, RandomWeights(), precision)
    weights.load_private()
    shape = KvShape(1, 1, program.head_dim, DTYPES[precision.dtype])
    expected = _logits(Interpreter(program, RandomWeights(), precision), shape)
    errors = _logits(NativeBackend(program, weights, build, pool), shape) - expected
    return bool((errors.norm(dim=1) <= _TOLERANCE * expected.norm(dim=1)).all())


def _miniature(served: Program) -> Program:
    """One small layer with the served model's kinds of op, and the shape of its heads."""
    used: dict[str, Any] = {each.op: each.args for each in served.instructions}
    ops = Ops(layers=1, kv_heads=1, head_dim=served.head_dim)
    embedded = ops.embed(Matrix((("table", _VOCABULARY),), _WIDTH, sensitive=True))
    x = _attention(ops, served, used, _norm(ops, embedded, _WIDTH))
    if "scale_add" in used:
        x = ops.scale_add(embedded, 0.5, x)
    x = _norm(ops, x, _WIDTH)
    if "experts" in used:
        # Routed by the embeddings, which are exact: a rounding could change the choice.
        routes = ops.route(embedded.split(_EXPERTS)[0], 2, normalize=used["route"][-1])
        gate_up = tuple(_matrix(f"gate_up {e}", 2 * _HIDDEN, _WIDTH) for e in range(_EXPERTS))
        down = tuple(_matrix(f"down {e}", _WIDTH, _HIDDEN) for e in range(_EXPERTS))
        x = ops.experts(x, routes, Experts(gate_up), Experts(down))
    for name, activate in {"silu_mul": ops.silu_mul, "gelu_mul": ops.gelu_mul}.items():
        if name in used:
            both = ops.linear(x, _matrix(name, 2 * _HIDDEN, _WIDTH))
            x = ops.linear(
                activate(*both.split(_HIDDEN, _HIDDEN)), _matrix("down", _WIDTH, _HIDDEN)
            )
    return ops.finish(ops.linear(ops.sample_rows(x), _matrix("head", _VOCABULARY, _WIDTH)))


def _attention(ops: Ops, served: Program, used: dict[str, Any], x: Value) -> Value:
    dim, width = served.head_dim, used["attention"][0].width // served.kv_heads
    q, k, v = ops.linear(x, _matrix("qkv", width + 2 * dim, _WIDTH)).split(width, dim, dim)
    angles, interleaved = ops.rope_angles(*used["rope_angles"]), used["rope"][-1]
    q, k = (ops.rope(_norm(ops, each, dim), angles, interleaved) for each in (q, k))
    ops.store_kv(k, v, 0)
    windows = {_WINDOW if i.args[-1] else 0 for i in served.instructions if i.op == "attention"}
    out = None
    for window in sorted(windows):
        mixed = ops.attention(q, 0, dim**-0.5, window)
        out = ops.linear(mixed, _matrix(f"out {window}", _WIDTH, width), residual=out)
    assert out
    return out


def _matrix(name: str, outputs: int, inputs: int) -> Matrix:
    return Matrix(((name, outputs),), inputs)


def _norm(ops: Ops, x: Value, size: int) -> Value:
    return ops.rms_norm(x, Vector((("norm", size),)), 1e-5)


def _logits(backend: Backend, shape: KvShape) -> Tensor:
    cache, most = PagedKv(shape, blocks=5), max(_STEP_ROWS)
    workspace = backend.workspace(Capacity(most, most, sequences=1, samples=most))
    logits, first = [], 0
    for rows in _STEP_ROWS:
        entry = Entry(
            range(first, first + rows), first, [3, 1, 4, 0, 2], SamplingParams(), logit_rows=rows
        )
        run_whole(backend, workspace, Batch([entry]), cache.tensor)
        logits.append(workspace.view(backend.program.output)[:rows].clone())
        first += rows
    return torch.cat(logits)
