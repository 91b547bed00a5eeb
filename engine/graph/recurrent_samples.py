"""The sample cases of the ops that recurrent layers use. ops.py lists them."""

from engine.graph.program import Value, Vector
from engine.graph.recorder import Ops

_HEADS = 4
_KEY_HEADS = 2
_KEY_DIM = 32
_VALUE_DIM = 48  # a whole strip of the kernels' products, and half of one


def causal_conv(ops: Ops) -> Value:
    channels = 80
    weight = Vector((("weight", channels),), taps=4)
    return ops.causal_conv(ops.input(channels), weight, Vector((("bias", channels),)), 0)


def gated_delta_rule(ops: Ops, tiled: bool = False) -> Value:
    dt = ops.input(_HEADS)
    beta = ops.input(_HEADS)
    return ops.gated_delta_rule(*_qkv(ops), dt, beta, *_slow_decay(), _KEY_HEADS, tiled, 0)


def selective_scan(ops: Ops) -> Value:
    skip = Vector((("skip", _HEADS),))
    return ops.selective_scan(*_qkv(ops), ops.input(_HEADS), *_slow_decay(), skip, _KEY_HEADS, 0)


def _qkv(ops: Ops) -> tuple[Value, Value, Value]:
    widths = (_KEY_HEADS * _KEY_DIM, _KEY_HEADS * _KEY_DIM, _HEADS * _VALUE_DIM)
    queries, keys, values = ops.input(sum(widths)).split(*widths)
    return queries, keys, values


def _slow_decay() -> tuple[Vector, Vector]:
    """Returns an `a_log` and a `dt_bias` under which a state lasts for several chunks of tokens."""
    return Vector((("a_log", _HEADS),), offset=-4), Vector((("dt_bias", _HEADS),), offset=-2)
