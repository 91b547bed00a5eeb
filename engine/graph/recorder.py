"""What a model is written against. Calling an op records it, and computes nothing.

Token ids, positions and the KV cache come with each batch, so the ops that need them take no
argument for them. ops/ describes each op to the rest of the engine, and
engine/backends/reference/ops.py says what it computes.
"""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, Self

from engine.graph.cache_layout import (
    CacheKind,
    CacheLayout,
    Full,
    KvShape,
    State,
    Window,
    common_shape,
)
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

_LINE_FLOATS = 16  # a cache line
# Of recurrent layers. A head's state lies in panels of columns, whose width divides its sizes.
PANEL_COLUMNS = 16
MAX_RECURRENT_DIM = 256
MAX_TAPS = 8
ZERO_COLUMNS = -1  # in the order of gather_columns, a run of zeros
Activation = Literal["silu", "gelu", "clamped_swiglu"]


class Ops:
    """Records a program. It has a method for each op."""

    def __init__(
        self, layers: int | Sequence[CacheKind | None], kv_heads: int, head_dim: int
    ) -> None:
        """`layers` says what each layer's cache keeps. A number means so many that keep all.

        The last layers may keep nothing, and attend to an earlier layer's KV. `kv_heads` and
        `head_dim` are for the layers that have no shape of their own.
        """
        kinds = [Full()] * layers if isinstance(layers, int) else layers
        self._kinds, shape = _settle_shapes(kinds, KvShape(kv_heads, head_dim))
        self._cache = CacheLayout.of(self._kinds)
        self._kv_heads, self._head_dim = shape
        self._states: dict[int, range] = {}  # each recurrent layer's floats of a slot
        self._instructions: list[Instruction] = []
        self._inputs: list[Value] = []
        self._ids = itertools.count()

    @classmethod
    def without_attention(cls) -> Self:
        """Records a program that has no heads. Back ends still want a shape for them."""
        return cls(0, kv_heads=1, head_dim=16)

    def input(self, width: int) -> Value:
        """Adds a value that the caller fills before a run."""
        value = Value(next(self._ids), width)
        self._inputs.append(value)
        return value

    def embed(self, table: Matrix) -> Value:
        return self._compute("embed", table.inputs, table=table)

    def rms_norm(self, x: Value, weight: Vector | list[float], eps: float) -> Value:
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

    def scale_by(self, x: Value, weight: Vector) -> Value:
        return self._compute("scale_by", x.width, x=x, weight=weight)

    def scale_by_position(self, x: Value, growth: float, period: int, shift: int = 0) -> Value:
        numbers = {"growth": growth, "period": float(period), "shift": float(shift)}
        return self._compute("scale_by_position", x.width, x=x, **numbers)

    def soft_cap(self, x: Value, cap: float) -> Value:
        return self._compute("soft_cap", x.width, x=x, cap=cap)

    def silu_mul(self, gate: Value, up: Value) -> Value:
        return self._compute("silu_mul", gate.width, gate=gate, up=up)

    def gelu_mul(self, gate: Value, up: Value) -> Value:
        return self._compute("gelu_mul", gate.width, gate=gate, up=up)

    def route(
        self, logits: Value, count: int, normalize: bool, scales: Vector | None = None
    ) -> Value:
        options = _given(scales=scales)
        return self._compute(
            "route", 2 * count, logits=logits, count=count, normalize=normalize, **options
        )

    def sigmoid_route(
        self,
        logits: Value,
        count: int,
        normalize: bool,
        bias: Vector | None = None,
        groups: int = 1,
        top_groups: int = 1,
    ) -> Value:
        choice = {"count": count, "groups": groups, "top_groups": top_groups}
        return self._compute(
            "sigmoid_route", 2 * count, logits=logits, normalize=normalize, bias=bias, **choice
        )

    def experts(
        self,
        x: Value,
        routes: Value,
        gate_up: Experts,
        down: Experts,
        activation: Activation = "silu",
        gate_up_bias: Vector | None = None,
        down_bias: Vector | None = None,
        weighs_inputs: bool = False,
    ) -> Value:
        options = _given(
            activation=None if activation == "silu" else activation,
            gate_up_bias=gate_up_bias,
            down_bias=down_bias,
            weighs_inputs=weighs_inputs,
        )
        return self._compute(
            "experts", down.outputs, x=x, routes=routes, gate_up=gate_up, down=down, **options
        )

    def rope_angles(self, frequencies: list[float], magnitude: float = 1.0) -> Value:
        width = 2 * len(frequencies)
        return self._compute("rope_angles", width, frequencies=frequencies, magnitude=magnitude)

    def rope(self, x: Value, angles: Value, interleaved: bool = False, head_dim: int = 0) -> Value:
        form = {"interleaved": interleaved, "head_dim": head_dim or self._head_dim}
        return self._compute("rope", x.width, x=x, angles=angles, **form)

    def store_kv(self, keys: Value, values: Value, layer: int) -> None:
        layer = self._cache.cache_layer(layer)
        self._record("store_kv", None, keys=keys, values=values, layer=layer)

    def attention(
        self,
        queries: Value,
        layer: int,
        scale: float,
        window: int = 0,
        chunked: bool = False,
        sinks: Vector | None = None,
        both_ways: Value | None = None,
    ) -> Value:
        kind = self._kinds[layer]
        if isinstance(kind, Window) and not 0 < window <= kind.size:
            raise ValueError(f"Layer {layer} attends further back than its cache keeps")
        layer = self._cache.cache_layer(layer)
        args = {"layer": layer, "scale": scale, "window": window}
        options = _given(chunked=chunked, sinks=sinks, both_ways=both_ways)
        return self._compute("attention", queries.width, queries=queries, **args, **options)

    def cross_attention(self, queries: Value, layer: int, scale: float, keys: int) -> Value:
        args = {"layer": self._cache.cache_layer(layer), "scale": scale, "keys": keys}
        return self._compute("cross_attention", queries.width, queries=queries, **args)

    def sigmoid_mul(self, gate: Value, x: Value) -> Value:
        return self._compute("sigmoid_mul", x.width, gate=gate, x=x)

    def gather_columns(self, x: Value, run: int, order: Sequence[int]) -> Value:
        return self._compute("gather_columns", run * len(order), x=x, run=run, order=tuple(order))

    def causal_conv(self, x: Value, weight: Vector, bias: Vector | None, layer: int) -> Value:
        state = self._state(layer, (weight.taps - 1) * x.width)
        return self._compute("causal_conv", x.width, x=x, weight=weight, bias=bias, state=state)

    def gated_delta_rule(
        self,
        queries: Value,
        keys: Value,
        values: Value,
        dt: Value,
        beta: Value,
        a_log: Vector,
        dt_bias: Vector,
        key_heads: int,
        tiled: bool,
        layer: int,
    ) -> Value:
        return self._compute(
            "gated_delta_rule",
            values.width,
            queries=queries,
            keys=keys,
            values=values,
            dt=dt,
            beta=beta,
            a_log=a_log,
            dt_bias=dt_bias,
            key_heads=key_heads,
            tiled=tiled,
            state=self._state(layer, keys.width // key_heads * values.width),
        )

    def selective_scan(
        self,
        queries: Value,
        keys: Value,
        values: Value,
        dt: Value,
        a_log: Vector,
        dt_bias: Vector,
        skip: Vector,
        key_heads: int,
        layer: int,
    ) -> Value:
        return self._compute(
            "selective_scan",
            values.width,
            queries=queries,
            keys=keys,
            values=values,
            dt=dt,
            a_log=a_log,
            dt_bias=dt_bias,
            skip=skip,
            key_heads=key_heads,
            state=self._state(layer, keys.width // key_heads * values.width),
        )

    def layer_norm(self, x: Value, weight: Vector, bias: Vector | None, eps: float) -> Value:
        return self._compute("layer_norm", x.width, x=x, weight=weight, bias=bias, eps=eps)

    def gelu(self, x: Value) -> Value:
        return self._compute("gelu", x.width, x=x)

    def tanh_gelu(self, x: Value) -> Value:
        return self._compute("tanh_gelu", x.width, x=x)

    def erf_gelu_mul(self, gate: Value, up: Value) -> Value:
        return self._compute("erf_gelu_mul", gate.width, gate=gate, up=up)

    def tanh(self, x: Value) -> Value:
        return self._compute("tanh", x.width, x=x)

    def clamp(self, x: Value, low: Table, high: Table) -> Value:
        return self._compute("clamp", x.width, x=x, low=low, high=high)

    def add_rows(self, x: Value, table: Table, indices: Value) -> Value:
        return self._compute("add_rows", x.width, x=x, table=table, indices=indices)

    def add_features(self, x: Value, features: Value, mask: Value, replaces: bool) -> Value:
        return self._compute(
            "add_features", x.width, x=x, features=features, mask=mask, replaces=replaces
        )

    def self_attention(
        self,
        queries: Value,
        keys: Value,
        values: Value,
        scale: float,
        window: int = 0,
        causal: bool = False,
        bias: Table | None = None,
        key_counts: Value | None = None,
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
            **_given(key_counts=key_counts),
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
            layers=self._cache.num_cache_layers,
            kv_heads=self._kv_heads,
            head_dim=self._head_dim,
            cache=replace(self._cache, states=tuple(self._states.items())),
        )

    def _state(self, layer: int, floats: int) -> int:
        """Gives an op of a recurrent layer its own floats in a state slot. Returns their offset."""
        if layer < max(self._states, default=0):
            raise ValueError("Recurrent layers must be recorded in order")
        offset = max((part.stop for part in self._states.values()), default=0)
        start = self._states[layer].start if layer in self._states else offset
        self._states[layer] = range(start, offset + -(-floats // _LINE_FLOATS) * _LINE_FLOATS)
        return offset

    def _compute(self, op: str, width: int, /, **args: Argument) -> Value:
        """Records an op whose result has `width` columns, and returns that result."""
        out = Value(next(self._ids), width)
        self._record(op, out, **args)
        return out

    def _record(self, op: str, out: Value | None, /, **args: Argument) -> None:
        self._instructions.append(Instruction(op, out, args))


def _settle_shapes(
    kinds: Sequence[CacheKind | None], default: KvShape
) -> tuple[list[CacheKind], KvShape]:
    """Returns the kinds of the layers that keep anything, and the shape of their cache.

    The kinds have shapes only if those differ.
    """
    kept = [kind for kind in kinds if kind]
    if None in kinds[: len(kept)]:
        raise ValueError("Only a model's last layers may keep nothing")
    shapes = list({kind.shape or default for kind in kept if not isinstance(kind, State)})

    def settle(kind: CacheKind) -> CacheKind:
        if isinstance(kind, State):
            return kind
        return replace(kind, shape=kind.shape or default if len(shapes) > 1 else None)

    return list(map(settle, kept)), common_shape(shapes or [default])


def _given(**options: Argument) -> dict[str, Argument]:
    """Returns the options that are set. A back end that lacks the others can still run the op."""
    return {name: value for name, value in options.items() if value}
