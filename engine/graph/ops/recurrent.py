"""The ops of recurrent layers, which keep a state in place of KV."""

from functools import partial

from engine.graph.ops.spec import CacheAccess, HeadShape, OpCost, OpSpec
from engine.graph.program import Instruction, Value, Vector
from engine.graph.recorder import Ops

_HEADS = 4
_KEY_HEADS = 2
_KEY_DIM = 32
_VALUE_DIM = 48  # a whole strip of the kernels' products, and half of one
_RECURRENCE = ("queries", "keys", "values", "dt")


def _recurrence_cost(products: int, instruction: Instruction) -> OpCost:
    """A row takes some `products` with each element of the state."""
    args = instruction.args
    elements = args["keys"].width // args["key_heads"] * args["values"].width
    return OpCost(state_flops=2 * products * elements)


def _sample_causal_conv(ops: Ops, heads: HeadShape) -> Value:
    channels = 80
    weight = Vector((("weight", channels),), taps=4)
    return ops.causal_conv(ops.input(channels), weight, Vector((("bias", channels),)), 0)


def _sample_gated_delta_rule(ops: Ops, heads: HeadShape, tiled: bool = False) -> Value:
    dt = ops.input(_HEADS)
    beta = ops.input(_HEADS)
    return ops.gated_delta_rule(*_qkv(ops), dt, beta, *_slow_decay(), _KEY_HEADS, tiled, 0)


def _sample_selective_scan(ops: Ops, heads: HeadShape) -> Value:
    skip = Vector((("skip", _HEADS),))
    return ops.selective_scan(*_qkv(ops), ops.input(_HEADS), *_slow_decay(), skip, _KEY_HEADS, 0)


def _qkv(ops: Ops) -> tuple[Value, Value, Value]:
    widths = (_KEY_HEADS * _KEY_DIM, _KEY_HEADS * _KEY_DIM, _HEADS * _VALUE_DIM)
    queries, keys, values = ops.input(sum(widths)).split(*widths)
    return queries, keys, values


def _slow_decay() -> tuple[Vector, Vector]:
    """Returns an `a_log` and a `dt_bias` under which a state lasts for several chunks of tokens."""
    return Vector((("a_log", _HEADS),), offset=-4), Vector((("dt_bias", _HEADS),), offset=-2)


OPS: dict[str, OpSpec] = {
    "causal_conv": OpSpec(
        arguments=("x", "weight", "bias", "state"),
        samples={"causal_conv": _sample_causal_conv},
        cache=CacheAccess.STATE,
    ),
    "gated_delta_rule": OpSpec(
        arguments=(*_RECURRENCE, "beta", "a_log", "dt_bias", "key_heads", "tiled", "state"),
        samples={
            "gated_delta_rule": _sample_gated_delta_rule,
            "tiled gated_delta_rule": partial(_sample_gated_delta_rule, tiled=True),
        },
        cache=CacheAccess.STATE,
        cost=partial(_recurrence_cost, 3),
    ),
    "selective_scan": OpSpec(
        arguments=(*_RECURRENCE, "a_log", "dt_bias", "skip", "key_heads", "state"),
        samples={"selective_scan": _sample_selective_scan},
        cache=CacheAccess.STATE,
        cost=partial(_recurrence_cost, 2),
    ),
}
