"""Checks a kernel build against the reference on a tiny model, to catch a bad CPU or compiler."""

import torch
from torch import Tensor

from engine.batch import Batch, Draw, Entry
from engine.config import ModelConfig
from engine.kv.paged import PagedKv
from engine.kv.shape import KvShape
from engine.models import record_model
from engine.ops.backend import Backend, Capacity, run_whole
from engine.ops.cpu import _native
from engine.ops.cpu.backend import NativeBackend
from engine.ops.cpu.packed_model import PackedModel
from engine.ops.interpreter import Interpreter
from engine.weights.precision import DTYPES, Precision
from engine.weights.source import RandomWeights

# Rounding activations to int8 costs the worst row up to 4%, and a wrong kernel about 100%.
_TOLERANCE = 0.15
# Steps that reach every path of linear and of attention: many rows, several, and one.
_STEP_ROWS = (131, 13, 1)


def agrees_with_reference(
    build: str, pool: _native.Pool, config: ModelConfig, precision: Precision
) -> bool:
    heads = {"num_attention_heads": config.heads // config.kv_heads, "num_key_value_heads": 1}
    sizes = {"vocab_size": 200, "hidden_size": 96, "intermediate_size": 224}
    _, program = record_model(
        {"model_type": "llama", "num_hidden_layers": 1, "head_dim": config.head_dim} | heads | sizes
    )
    weights = PackedModel(program, RandomWeights(), precision)
    weights.load_private()
    shape = KvShape(1, 1, config.head_dim, DTYPES[precision.dtype])
    expected = _logits(Interpreter(program, RandomWeights(), precision), shape)
    errors = _logits(NativeBackend(program, weights, build, pool), shape) - expected
    return bool((errors.norm(dim=1) <= _TOLERANCE * expected.norm(dim=1)).all())


def _logits(backend: Backend, shape: KvShape) -> Tensor:
    cache, most = PagedKv(shape, blocks=5), max(_STEP_ROWS)
    workspace = backend.workspace(Capacity(most, most, sequences=1, samples=most))
    logits, first = [], 0
    for rows in _STEP_ROWS:
        entry = Entry(range(first, first + rows), first, [3, 1, 4, 0, 2], Draw(), logit_rows=rows)
        run_whole(backend, workspace, Batch([entry]), cache.tensor)
        logits.append(workspace.view(backend.program.output)[:rows].clone())
        first += rows
    return torch.cat(logits)
