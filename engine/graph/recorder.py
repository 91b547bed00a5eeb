"""What a model is written against. Calling an op records it, and computes nothing.

Token ids, positions and the KV cache come with each batch, so the ops that need them take no
argument for them. ops.py describes each op to the rest of the engine, and
engine/backends/reference/ops.py says what it computes.
"""

import itertools
from collections.abc import Sequence

from engine.graph.cache_layout import CacheKind, CacheLayout, Full, Window
from engine.graph.program import Argument, Experts, Instruction, Matrix, Program, Value, Vector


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
