"""Ops that only prefill nodes run: those of encoders and towers, and of pictures' features."""

from collections.abc import Callable
from functools import partial

from engine.graph.ops.attention import attention_cost
from engine.graph.ops.samples import WIDE, WIDTH, sample_gate, sample_matrix, sample_vector
from engine.graph.ops.spec import HeadShape, OpCost, OpSpec
from engine.graph.program import Instruction, Table, Value
from engine.graph.recorder import Ops


def _self_attention_cost(instruction: Instruction) -> OpCost:
    """Pairs are counted as if it were causal, so one that looks both ways costs twice as much."""
    cost = attention_cost(instruction)
    return cost if instruction.args["causal"] else cost._replace(pair_flops=2 * cost.pair_flops)


def _sample_layer_norm(ops: Ops, heads: HeadShape) -> Value:
    x = ops.layer_norm(ops.input(WIDTH), sample_vector(WIDTH), sample_vector(WIDTH), 1e-12)
    return ops.layer_norm(x, sample_vector(WIDTH), None, 1e-5)


def _sample_gelu_linear(gelu: Callable[[Ops, Value], Value], ops: Ops, heads: HeadShape) -> Value:
    """The CPU has one kernel for both."""
    weight = sample_matrix("weight", 48, WIDE)
    return gelu(ops, ops.linear(ops.input(WIDE), weight, sample_vector(48)))


def _sample_add_features(ops: Ops, heads: HeadShape) -> Value:
    x = ops.add_features(ops.input(WIDTH), ops.input(WIDTH), ops.input(1), replaces=True)
    return ops.add_features(x, ops.input(WIDTH), ops.input(1), replaces=False)


def _sample_add_rows(ops: Ops, heads: HeadShape) -> Value:
    return ops.add_rows(ops.input(WIDTH), Table("table", (2, WIDTH)), ops.input(1))


def _sample_self_attention(
    ops: Ops, heads: HeadShape, window: int = 0, causal: bool = False, biased: bool = False
) -> Value:
    widths = (heads.kv_width * (1 if biased else heads.group), heads.kv_width, heads.kv_width)
    queries, keys, values = ops.input(sum(widths)).split(*widths)
    bias = Table("bias", (41, heads.kv_heads)) if biased else None
    return ops.self_attention(queries, keys, values, heads.dim**-0.5, window, causal, bias)


def _sample_key_counts(ops: Ops, heads: HeadShape) -> Value:
    queries, keys, values = ops.input(3 * heads.kv_width).split(*[heads.kv_width] * 3)
    counts = ops.scale_add(ops.input(1), 64)
    return ops.self_attention(queries, keys, values, heads.dim**-0.5, key_counts=counts)


def _sample_clamp(ops: Ops, heads: HeadShape) -> Value:
    return ops.clamp(ops.input(WIDTH), Table("low", ()), Table("high", ()))


OPS: dict[str, OpSpec] = {
    "layer_norm": OpSpec(
        arguments=("x", "weight", "bias", "eps"), samples={"layer_norm": _sample_layer_norm}
    ),
    "gelu": OpSpec(
        arguments=("x",),
        samples={
            "gelu": lambda ops, _: ops.gelu(ops.input(WIDTH)),
            "gelu of a linear": partial(_sample_gelu_linear, Ops.gelu),
        },
    ),
    "tanh_gelu": OpSpec(
        arguments=("x",),
        samples={
            "tanh_gelu": lambda ops, _: ops.tanh_gelu(ops.input(WIDTH)),
            "tanh_gelu of a linear": partial(_sample_gelu_linear, Ops.tanh_gelu),
        },
    ),
    "add_features": OpSpec(
        arguments=("x", "features", "mask", "replaces"),
        samples={"add_features": _sample_add_features},
    ),
    "erf_gelu_mul": OpSpec(
        arguments=("gate", "up"), samples={"erf_gelu_mul": partial(sample_gate, Ops.erf_gelu_mul)}
    ),
    "tanh": OpSpec(arguments=("x",), samples={"tanh": lambda ops, _: ops.tanh(ops.input(WIDTH))}),
    "clamp": OpSpec(arguments=("x", "low", "high"), samples={"clamp": _sample_clamp}),
    "add_rows": OpSpec(arguments=("x", "table", "indices"), samples={"add_rows": _sample_add_rows}),
    "self_attention": OpSpec(
        arguments=("queries", "keys", "values", "scale", "window", "causal", "bias"),
        samples={
            "self_attention": _sample_self_attention,
            "causal self_attention": partial(_sample_self_attention, causal=True),
            "local self_attention": partial(_sample_self_attention, window=24, biased=True),
            "self_attention to some keys": _sample_key_counts,
        },
        options=("key_counts",),
        mixes_rows=True,
        whole=("keys", "values", "key_counts"),
        cost=_self_attention_cost,
    ),
    "mean_rows": OpSpec(
        arguments=("x",),
        samples={"mean_rows": lambda ops, _: ops.mean_rows(ops.input(WIDTH))},
        mixes_rows=True,
    ),
}
