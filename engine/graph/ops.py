"""The op table: what the engine knows of each op, apart from how to compute it.

The plan, the speed model, the ranks' split and the self-check read it. To add a row-wise op, give
it a method in recorder.py, an entry here, a function in engine/backends/reference/ops.py and a
kernel in engine/backends/cpu/csrc/kernels/rowwise.h.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import partial
from typing import NamedTuple

from engine.graph import recurrent_samples
from engine.graph.program import Experts, Instruction, Lora, LoraTerm, Matrix, Table, Value, Vector
from engine.graph.recorder import Activation, Ops


class CacheAccess(Enum):
    """What an op does to the KV cache, at the place that its argument `layer` names."""

    NONE = auto()
    READS = auto()
    WRITES = auto()
    # It takes a recurrent state, at the offset `state` of a slot, through its rows. Such an op may
    # run a tile of rows at a time, so long as the tiles go in order.
    STATE = auto()


class Sharding(Enum):
    """How tensor-parallel ranks divide an op's columns."""

    REPLICATED = auto()  # every rank computes all of it, so none of its values may be divided
    HEADS = auto()  # a rank gets some heads of each of its values
    CHANNELS = auto()  # a rank gets some channels of each of its values
    FOLLOWS_HEADS = auto()  # it treats each head of `x` alone, so `x` is divided if its result is
    LINEAR = auto()  # a rank gets some outputs or some inputs, as its neighbours need
    EXPERTS = auto()  # a rank gets some hidden channels of every expert


class OpCost(NamedTuple):
    """An op's share of the work. What is linear in a row's width is too little to count."""

    weights: int = 0  # that it may multiply a row by
    used_share: float = 1.0  # of those, by one row
    pair_flops: int = 0  # for each pair of a query and a key
    window: int = 0  # the most keys that a query sees, or 0 for all before it
    state_flops: int = 0  # for each row, in a recurrence


class HeadShape(NamedTuple):
    """The heads that a sample case is recorded with."""

    dim: int = 128
    group: int = 3  # query heads for each KV head
    kv_heads: int = 2

    @property
    def kv_width(self) -> int:
        return self.kv_heads * self.dim


# Records a small program that calls an op, and returns the value to compare with the reference's.
SampleCase = Callable[[Ops, HeadShape], Value]


@dataclass(frozen=True)
class OpSpec:
    """The defaults describe a cheap op that treats each row alone."""

    arguments: tuple[str, ...]  # as the recorder and every back end name them
    samples: Mapping[str, SampleCase]  # by the name that a failure is reported under
    options: tuple[str, ...] = ()  # more arguments, which an instruction has only if they are set
    mixes_rows: bool = False  # whether a row's result depends on other rows
    whole: tuple[str, ...] = ()  # arguments that have all of the batch's rows, whichever are run
    cpu_only: bool = False  # only encoders call it, and no GPU runs those
    cache: CacheAccess = CacheAccess.NONE
    sharding: Sharding = Sharding.REPLICATED
    cost: Callable[[Instruction], OpCost] = lambda instruction: OpCost()


def spec_of(instruction: Instruction) -> OpSpec:
    """Looks an instruction's op up. Raises ValueError if the table does not describe it."""
    spec = OPS.get(instruction.op)
    if spec is None or set(instruction.args) - set(spec.options) != set(spec.arguments):
        raise ValueError(f"The op table has no {instruction.op}({', '.join(instruction.args)})")
    return spec


def cost_of(instruction: Instruction) -> OpCost:
    return spec_of(instruction).cost(instruction)


def _linear_cost(instruction: Instruction) -> OpCost:
    return OpCost(weights=sum(matrix.outputs * matrix.inputs for matrix in instruction.matrices))


def _experts_cost(instruction: Instruction) -> OpCost:
    chosen = instruction.args["routes"].width // 2
    experts = len(instruction.args["down"].matrices)
    return _linear_cost(instruction)._replace(used_share=chosen / experts)


def _attention_cost(instruction: Instruction) -> OpCost:
    """Each pair takes two products: the query by the key, and the score by the value."""
    width = instruction.args["queries"].width
    window = instruction.args["window"]
    if "chunked" in instruction.args:
        window = -(-window // 2)  # which is what a query sees on average
    return OpCost(pair_flops=4 * width, window=window)


def _self_attention_cost(instruction: Instruction) -> OpCost:
    """Pairs are counted as if it were causal, so one that looks both ways costs twice as much."""
    cost = _attention_cost(instruction)
    return cost if instruction.args["causal"] else cost._replace(pair_flops=2 * cost.pair_flops)


def _recurrence_cost(products: int, instruction: Instruction) -> OpCost:
    """A row takes some `products` with each element of the state."""
    args = instruction.args
    elements = args["keys"].width // args["key_heads"] * args["values"].width
    return OpCost(state_flops=2 * products * elements)


# The widths of the sample cases: a short group of rotated weights, and a whole one.
_WIDTH = 128
_WIDE = 256


def _matrix(name: str, outputs: int, inputs: int) -> Matrix:
    return Matrix(((name, outputs),), inputs)


def _vector(size: int) -> Vector:
    return Vector((("vector", size),))


def _sample_embed(ops: Ops, heads: HeadShape) -> Value:
    return ops.embed(Matrix((("table", 200),), _WIDTH, sensitive=True))


def _sample_linear(ops: Ops, heads: HeadShape, inputs: int = _WIDTH) -> Value:
    return ops.linear(ops.input(inputs), _matrix("weight", 48, inputs), _vector(48), ops.input(48))


def _sample_add_lora(ops: Ops, heads: HeadShape) -> Value:
    """Adapter 1 changes both parts of a fused linear, and adapter 2 only the second."""
    term = partial(LoraTerm, a="a", b="b", inputs=_WIDTH, scale=2.0)
    terms = (
        term(adapter=1, column=0, outputs=40, rank=8),
        term(adapter=1, column=40, outputs=24, rank=20),
        term(adapter=2, column=40, outputs=24, rank=3),
    )
    y = ops.input(64)
    ops.add_lora(y, ops.input(_WIDTH), Lora(terms))
    return y


def _sample_gate(gate: Callable[[Ops, Value, Value], Value], ops: Ops, heads: HeadShape) -> Value:
    return gate(ops, ops.input(_WIDTH), ops.input(_WIDTH))


def _sample_gated_linear(
    gate: Callable[[Ops, Value, Value], Value], ops: Ops, heads: HeadShape
) -> Value:
    """The CPU has one kernel for a linear and the gate after it."""
    both = ops.linear(ops.input(_WIDE), _matrix("weight", 2 * _WIDTH, _WIDE))
    return gate(ops, *both.split(_WIDTH, _WIDTH))


def _sample_experts(
    ops: Ops,
    heads: HeadShape,
    activation: Activation = "silu",
    biased: bool = False,
    weighs_inputs: bool = False,
) -> Value:
    gate_up = Experts(tuple(_matrix(f"gate_up.{e}", 2 * _WIDE, _WIDTH) for e in range(3)))
    down = Experts(tuple(_matrix(f"down.{e}", 64, _WIDE) for e in range(3)))
    gate_up_bias, down_bias = (_vector(3 * e.outputs) if biased else None for e in (gate_up, down))
    x = ops.input(_WIDTH)
    routes = ops.route(ops.input(3), 2, True)
    return ops.experts(x, routes, gate_up, down, activation, gate_up_bias, down_bias, weighs_inputs)


def _sample_rope_angles(ops: Ops, heads: HeadShape) -> Value:
    return ops.rope_angles([0.8**i for i in range(heads.dim // 2)], magnitude=1.3)


def _sample_rope(ops: Ops, heads: HeadShape) -> Value:
    return ops.rope(ops.input(heads.kv_width), _sample_rope_angles(ops, heads))


def _sample_interleaved_rope(ops: Ops, heads: HeadShape) -> Value:
    """It also leaves half of each head unturned."""
    angles = ops.rope_angles([0.8**i for i in range(max(1, heads.dim // 4))])
    return ops.rope(ops.input(heads.kv_width), angles, interleaved=True)


def _sample_attention(
    ops: Ops, heads: HeadShape, window: int = 0, chunked: bool = False, has_sinks: bool = False
) -> Value:
    queries = ops.input(heads.group * heads.kv_width)
    sinks = _vector(heads.group * heads.kv_heads) if has_sinks else None
    return ops.attention(queries, 0, heads.dim**-0.5, window, chunked, sinks)


def _sample_store_kv(ops: Ops, heads: HeadShape) -> Value:
    """Attention reads back what was stored."""
    keys, values = ops.input(2 * heads.kv_width).split(heads.kv_width, heads.kv_width)
    ops.store_kv(keys, values, 0)
    return _sample_attention(ops, heads)


def _sample_sample(ops: Ops, heads: HeadShape) -> Value:
    logits = ops.sample_rows(ops.input(300))
    ops.sample(logits)
    return logits


def _sample_layer_norm(ops: Ops, heads: HeadShape) -> Value:
    x = ops.layer_norm(ops.input(_WIDTH), _vector(_WIDTH), _vector(_WIDTH), 1e-12)
    return ops.layer_norm(x, _vector(_WIDTH), None, 1e-5)


def _sample_gelu_linear(ops: Ops, heads: HeadShape) -> Value:
    """The CPU has one kernel for both."""
    return ops.gelu(ops.linear(ops.input(_WIDE), _matrix("weight", 48, _WIDE), _vector(48)))


def _sample_add_rows(ops: Ops, heads: HeadShape) -> Value:
    return ops.add_rows(ops.input(_WIDTH), Table("table", (2, _WIDTH)), ops.input(1))


def _sample_self_attention(
    ops: Ops, heads: HeadShape, window: int = 0, causal: bool = False, biased: bool = False
) -> Value:
    widths = (heads.kv_width * (1 if biased else heads.group), heads.kv_width, heads.kv_width)
    queries, keys, values = ops.input(sum(widths)).split(*widths)
    bias = Table("bias", (41, heads.kv_heads)) if biased else None
    return ops.self_attention(queries, keys, values, heads.dim**-0.5, window, causal, bias)


_ENCODER_OPS: dict[str, OpSpec] = {
    "layer_norm": OpSpec(
        arguments=("x", "weight", "bias", "eps"), samples={"layer_norm": _sample_layer_norm}
    ),
    "gelu": OpSpec(
        arguments=("x",),
        samples={
            "gelu": lambda ops, _: ops.gelu(ops.input(_WIDTH)),
            "gelu of a linear": _sample_gelu_linear,
        },
    ),
    "erf_gelu_mul": OpSpec(
        arguments=("gate", "up"), samples={"erf_gelu_mul": partial(_sample_gate, Ops.erf_gelu_mul)}
    ),
    "tanh": OpSpec(arguments=("x",), samples={"tanh": lambda ops, _: ops.tanh(ops.input(_WIDTH))}),
    "add_rows": OpSpec(arguments=("x", "table", "indices"), samples={"add_rows": _sample_add_rows}),
    "self_attention": OpSpec(
        arguments=("queries", "keys", "values", "scale", "window", "causal", "bias"),
        samples={
            "self_attention": _sample_self_attention,
            "causal self_attention": partial(_sample_self_attention, causal=True),
            "local self_attention": partial(_sample_self_attention, window=24, biased=True),
        },
        mixes_rows=True,
        whole=("keys", "values"),
        cost=_self_attention_cost,
    ),
    "mean_rows": OpSpec(
        arguments=("x",),
        samples={"mean_rows": lambda ops, _: ops.mean_rows(ops.input(_WIDTH))},
        mixes_rows=True,
    ),
}

_RECURRENCE = ("queries", "keys", "values", "dt")

OPS: dict[str, OpSpec] = {
    "embed": OpSpec(arguments=("table",), samples={"embed": _sample_embed}),
    "rms_norm": OpSpec(
        arguments=("x", "weight", "eps"),
        samples={
            "rms_norm": lambda ops, _: ops.rms_norm(ops.input(_WIDTH), _vector(_WIDTH), 1e-5),
            "rms_norm of heads": lambda ops, heads: ops.rms_norm(
                ops.input(heads.kv_width), _vector(heads.dim), 1e-5
            ),
        },
        sharding=Sharding.FOLLOWS_HEADS,
    ),
    "linear": OpSpec(
        arguments=("x", "weight", "bias", "residual"),
        samples={"linear": _sample_linear, "wide linear": partial(_sample_linear, inputs=_WIDE)},
        sharding=Sharding.LINEAR,
        cost=_linear_cost,
    ),
    "add_lora": OpSpec(arguments=("y", "x", "lora"), samples={"add_lora": _sample_add_lora}),
    "scale_add": OpSpec(
        arguments=("x", "factor", "residual"),
        samples={
            "scale_add": lambda ops, _: ops.scale_add(ops.input(_WIDTH), 0.5, ops.input(_WIDTH))
        },
    ),
    "scale_by": OpSpec(
        arguments=("x", "weight"),
        samples={"scale_by": lambda ops, _: ops.scale_by(ops.input(_WIDTH), _vector(1))},
    ),
    "scale_by_position": OpSpec(
        arguments=("x", "growth", "period", "shift"),
        samples={
            "scale_by_position": lambda ops, _: ops.scale_by_position(ops.input(_WIDTH), 0.5, 25, 1)
        },
        sharding=Sharding.FOLLOWS_HEADS,
    ),
    "soft_cap": OpSpec(
        arguments=("x", "cap"),
        samples={"soft_cap": lambda ops, _: ops.soft_cap(ops.input(_WIDTH), 1.5)},
    ),
    "silu_mul": OpSpec(
        arguments=("gate", "up"),
        samples={
            "silu_mul": partial(_sample_gate, Ops.silu_mul),
            "silu_mul of a linear": partial(_sample_gated_linear, Ops.silu_mul),
        },
        sharding=Sharding.CHANNELS,
    ),
    "gelu_mul": OpSpec(
        arguments=("gate", "up"),
        samples={
            "gelu_mul": partial(_sample_gate, Ops.gelu_mul),
            "gelu_mul of a linear": partial(_sample_gated_linear, Ops.gelu_mul),
        },
        sharding=Sharding.CHANNELS,
    ),
    "route": OpSpec(
        arguments=("logits", "count", "normalize"),
        samples={
            "route": lambda ops, _: ops.route(ops.input(3), 2, normalize=False),
            "normalised route": lambda ops, _: ops.route(ops.input(3), 2, normalize=True),
            "scaled route": lambda ops, _: ops.route(ops.input(3), 2, True, _vector(3)),
        },
        options=("scales",),
    ),
    "sigmoid_route": OpSpec(
        arguments=("logits", "count", "normalize", "bias", "groups", "top_groups"),
        samples={
            "sigmoid_route": lambda ops, _: ops.sigmoid_route(ops.input(3), 1, normalize=False),
            "sigmoid_route in groups": lambda ops, _: ops.sigmoid_route(
                ops.input(12), 3, True, _vector(12), groups=4, top_groups=2
            ),
        },
    ),
    "experts": OpSpec(
        arguments=("x", "routes", "gate_up", "down"),
        samples={
            "experts": _sample_experts,
            "experts with GELU": partial(_sample_experts, activation="gelu"),
            "clamped experts": partial(_sample_experts, activation="clamped_swiglu", biased=True),
            "experts with weighed inputs": partial(_sample_experts, weighs_inputs=True),
        },
        options=("activation", "gate_up_bias", "down_bias", "weighs_inputs"),
        sharding=Sharding.EXPERTS,
        cost=_experts_cost,
    ),
    "rope_angles": OpSpec(
        arguments=("frequencies", "magnitude"), samples={"rope_angles": _sample_rope_angles}
    ),
    "rope": OpSpec(
        arguments=("x", "angles", "interleaved", "head_dim"),
        samples={"rope": _sample_rope, "interleaved rope": _sample_interleaved_rope},
        sharding=Sharding.FOLLOWS_HEADS,
    ),
    "store_kv": OpSpec(
        arguments=("keys", "values", "layer"),
        samples={"store_kv": _sample_store_kv},
        cache=CacheAccess.WRITES,
        sharding=Sharding.HEADS,
    ),
    "attention": OpSpec(
        arguments=("queries", "layer", "scale", "window"),
        samples={
            "attention": _sample_attention,
            "windowed attention": partial(_sample_attention, window=24),
            "chunked attention": partial(_sample_attention, window=24, chunked=True),
            "attention with sinks": partial(_sample_attention, window=24, has_sinks=True),
        },
        options=("chunked", "sinks"),
        mixes_rows=True,
        cache=CacheAccess.READS,
        sharding=Sharding.HEADS,
        cost=_attention_cost,
    ),
    "sigmoid_mul": OpSpec(
        arguments=("gate", "x"),
        samples={
            "sigmoid_mul": partial(_sample_gate, Ops.sigmoid_mul),
            "sigmoid_mul by row": lambda ops, _: ops.sigmoid_mul(ops.input(1), ops.input(_WIDTH)),
        },
    ),
    "gather_columns": OpSpec(
        arguments=("x", "run", "order"),
        samples={"gather_columns": lambda ops, _: ops.gather_columns(ops.input(96), 24, [3, 0, 2])},
    ),
    "causal_conv": OpSpec(
        arguments=("x", "weight", "bias", "state"),
        samples={"causal_conv": lambda ops, _: recurrent_samples.causal_conv(ops)},
        cache=CacheAccess.STATE,
    ),
    "gated_delta_rule": OpSpec(
        arguments=(*_RECURRENCE, "beta", "a_log", "dt_bias", "key_heads", "tiled", "state"),
        samples={
            "gated_delta_rule": lambda ops, _: recurrent_samples.gated_delta_rule(ops),
            "tiled gated_delta_rule": lambda ops, _: recurrent_samples.gated_delta_rule(ops, True),
        },
        cache=CacheAccess.STATE,
        cost=partial(_recurrence_cost, 3),
    ),
    "selective_scan": OpSpec(
        arguments=(*_RECURRENCE, "a_log", "dt_bias", "skip", "key_heads", "state"),
        samples={"selective_scan": lambda ops, _: recurrent_samples.selective_scan(ops)},
        cache=CacheAccess.STATE,
        cost=partial(_recurrence_cost, 2),
    ),
    "sample_rows": OpSpec(
        arguments=("x",),
        samples={"sample_rows": lambda ops, _: ops.sample_rows(ops.input(_WIDTH))},
        mixes_rows=True,
    ),
    "sample": OpSpec(arguments=("logits",), samples={"sample": _sample_sample}),
    **{name: replace(spec, cpu_only=True) for name, spec in _ENCODER_OPS.items()},
}
