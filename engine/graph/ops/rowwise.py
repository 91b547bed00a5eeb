"""Cheap ops that treat each row alone: norms, scalings and gates."""

from collections.abc import Callable
from functools import partial

from engine.graph.ops.samples import WIDE, WIDTH, sample_gate, sample_matrix, sample_vector
from engine.graph.ops.spec import HeadShape, OpSpec, Sharding
from engine.graph.program import Value
from engine.graph.recorder import ZERO_COLUMNS, Ops


def _sample_gated_linear(
    gate: Callable[[Ops, Value, Value], Value], ops: Ops, heads: HeadShape
) -> Value:
    """The CPU has one kernel for a linear and the gate after it."""
    both = ops.linear(ops.input(WIDE), sample_matrix("weight", 2 * WIDTH, WIDE))
    return gate(ops, *both.split(WIDTH, WIDTH))


OPS: dict[str, OpSpec] = {
    "rms_norm": OpSpec(
        arguments=("x", "weight", "eps"),
        samples={
            "rms_norm": lambda ops, _: ops.rms_norm(ops.input(WIDTH), sample_vector(WIDTH), 1e-5),
            "rms_norm of heads": lambda ops, heads: ops.rms_norm(
                ops.input(heads.kv_width), sample_vector(heads.dim), 1e-5
            ),
        },
        sharding=Sharding.FOLLOWS_HEADS,
    ),
    "scale_add": OpSpec(
        arguments=("x", "factor", "residual"),
        samples={
            "scale_add": lambda ops, _: ops.scale_add(ops.input(WIDTH), 0.5, ops.input(WIDTH))
        },
    ),
    "scale_by": OpSpec(
        arguments=("x", "weight"),
        samples={"scale_by": lambda ops, _: ops.scale_by(ops.input(WIDTH), sample_vector(1))},
    ),
    "scale_by_position": OpSpec(
        arguments=("x", "growth", "period", "shift"),
        samples={
            "scale_by_position": lambda ops, _: ops.scale_by_position(ops.input(WIDTH), 0.5, 25, 1)
        },
        sharding=Sharding.FOLLOWS_HEADS,
    ),
    "soft_cap": OpSpec(
        arguments=("x", "cap"),
        samples={"soft_cap": lambda ops, _: ops.soft_cap(ops.input(WIDTH), 1.5)},
    ),
    "silu_mul": OpSpec(
        arguments=("gate", "up"),
        samples={
            "silu_mul": partial(sample_gate, Ops.silu_mul),
            "silu_mul of a linear": partial(_sample_gated_linear, Ops.silu_mul),
        },
        sharding=Sharding.CHANNELS,
    ),
    "gelu_mul": OpSpec(
        arguments=("gate", "up"),
        samples={
            "gelu_mul": partial(sample_gate, Ops.gelu_mul),
            "gelu_mul of a linear": partial(_sample_gated_linear, Ops.gelu_mul),
        },
        sharding=Sharding.CHANNELS,
    ),
    "sigmoid_mul": OpSpec(
        arguments=("gate", "x"),
        samples={
            "sigmoid_mul": partial(sample_gate, Ops.sigmoid_mul),
            "sigmoid_mul by row": lambda ops, _: ops.sigmoid_mul(ops.input(1), ops.input(WIDTH)),
        },
    ),
    "gather_columns": OpSpec(
        arguments=("x", "run", "order"),
        samples={
            "gather_columns": lambda ops, _: ops.gather_columns(
                ops.input(96), 24, [3, 0, ZERO_COLUMNS, 2]
            )
        },
    ),
}
