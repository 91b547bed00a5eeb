"""What a model is written against. Calling an op records it, and computes nothing.

Token ids, positions and the KV cache come with each batch, so the ops that need them take no
argument for them. ops.py describes each op to the rest of the engine, and
engine/backends/reference/ops.py says what it computes.
"""

import itertools
from collections.abc import Sequence

from engine.graph.cache_layout import CacheKind, CacheLayout, Full, Window
from engine.graph.program import (
    Argument,
    Experts,
    Instruction,
    Lora,
    Matrix,
    Program,
    Table,
    Value,
    Vector,
)


class Ops:
    """Records a program. It has a method for each op."""

    def __init__(self, layers: int | Sequence[CacheKind], kv_heads: int, head_dim: int) -> None:
        """`layers` says what each layer's cache keeps. A number means so many that keep all."""
        self._kinds = [Full()] * layers if isinstance(layers, int) else layers
        self._cache = CacheLayout.of(self._kinds)
        self._kv_heads = kv_heads
        self._head_dim = head_dim
        self._instructions: list[Instruction] = []
        self._inputs: list[Value] = []
        self._ids = itertools.count()

    def input(self, width: int) -> Value:
        """Adds a value that the caller fills before a run."""
        value = Value(next(self._ids), width)
        self._inputs.append(value)
        return value

    def embed(self, table: Matrix) -> Value:
        return self._compute("embed", table.inputs, table=table)

    def rms_norm(self, x: Value, weight: Vector, eps: float) -> Value:
        return self._compute("rms_norm", x.width, x=x, weight=weight, eps=eps)

    def linear(
        self, x: Value, weight: Matrix, bias: Vector | None = None, residual: Value | None = None
    ) -> Value:
        return self._compute(
            "linear", weight.outputs, x=x, weight=weight, bias=bias, residual=residual
        )

    def add_lora(self, y: Value, x: Value, lora: Lora) -> None:
        """Changes y, the result of a linear of x, in place. So base models' rows cost nothing."""
        self._record("add_lora", None, y=y, x=x, lora=lora)

    def scale_add(self, x: Value, factor: float, residual: Value | None = None) -> Value:
        return self._compute("scale_add", x.width, x=x, factor=float(factor), residual=residual)

    def silu_mul(self, gate: Value, up: Value) -> Value:
        return self._compute("silu_mul", gate.width, gate=gate, up=up)

    def gelu_mul(self, gate: Value, up: Value) -> Value:
        return self._compute("gelu_mul", gate.width, gate=gate, up=up)

    def route(self, logits: Value, count: int, normalize: bool) -> Value:
        return self._compute("route", 2 * count, logits=logits, count=count, normalize=normalize)

    def experts(self, x: Value, routes: Value, gate_up: Experts, down: Experts) -> Value:
        return self._compute(
            "experts", down.outputs, x=x, routes=routes, gate_up=gate_up, down=down
        )

    def rope_angles(self, frequencies: list[float], magnitude: float = 1.0) -> Value:
        width = 2 * len(frequencies)
        return self._compute("rope_angles", width, frequencies=frequencies, magnitude=magnitude)

    def rope(self, x: Value, angles: Value, interleaved: bool = False) -> Value:
        return self._compute("rope", x.width, x=x, angles=angles, interleaved=interleaved)

    def store_kv(self, keys: Value, values: Value, layer: int) -> None:
        layer = self._cache.cache_layer(layer)
        self._record("store_kv", None, keys=keys, values=values, layer=layer)

    def attention(self, queries: Value, layer: int, scale: float, window: int = 0) -> Value:
        kind = self._kinds[layer]
        if isinstance(kind, Window) and not 0 < window <= kind.size:
            raise ValueError(f"Layer {layer} attends further back than its cache keeps")
        layer = self._cache.cache_layer(layer)
        return self._compute(
            "attention", queries.width, queries=queries, layer=layer, scale=scale, window=window
        )

    def layer_norm(self, x: Value, weight: Vector, bias: Vector | None, eps: float) -> Value:
        return self._compute("layer_norm", x.width, x=x, weight=weight, bias=bias, eps=eps)

    def gelu(self, x: Value) -> Value:
        return self._compute("gelu", x.width, x=x)

    def erf_gelu_mul(self, gate: Value, up: Value) -> Value:
        return self._compute("erf_gelu_mul", gate.width, gate=gate, up=up)

    def tanh(self, x: Value) -> Value:
        return self._compute("tanh", x.width, x=x)

    def add_rows(self, x: Value, table: Table, indices: Value) -> Value:
        return self._compute("add_rows", x.width, x=x, table=table, indices=indices)

    def self_attention(
        self,
        queries: Value,
        keys: Value,
        values: Value,
        scale: float,
        window: int = 0,
        causal: bool = False,
        bias: Table | None = None,
    ) -> Value:
        return self._compute(
            "self_attention",
            queries.width,
            queries=queries,
            keys=keys,
            values=values,
            scale=scale,
            window=window,
            causal=causal,
            bias=bias,
        )

    def mean_rows(self, x: Value) -> Value:
        """Averages each sequence that has a sampled row. Every later op sees only those means."""
        return self._compute("mean_rows", x.width, x=x)

    def sample_rows(self, x: Value) -> Value:
        """Keeps the rows that need logits. Every later op sees only those."""
        return self._compute("sample_rows", x.width, x=x)

    def sample(self, logits: Value) -> None:
        self._record("sample", None, logits=logits)

    def finish(self, output: Value) -> Program:
        return Program(
            instructions=tuple(self._instructions),
            inputs=tuple(self._inputs),
            output=output,
            layers=self._cache.num_layers,
            kv_heads=self._kv_heads,
            head_dim=self._head_dim,
            cache=self._cache,
        )

    def _compute(self, op: str, width: int, /, **args: Argument) -> Value:
        """Records an op whose result has `width` columns, and returns that result."""
        out = Value(next(self._ids), width)
        self._record(op, out, **args)
        return out

    def _record(self, op: str, out: Value | None, /, **args: Argument) -> None:
        self._instructions.append(Instruction(op, out, args))
