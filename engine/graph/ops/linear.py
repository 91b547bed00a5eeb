"""Ops that have a matrix of weights, and the routing of a mixture's experts."""

from functools import partial

from engine.graph.ops.samples import WIDE, WIDTH, sample_matrix, sample_vector
from engine.graph.ops.spec import HeadShape, OpCost, OpSpec, Sharding
from engine.graph.program import Experts, Instruction, Lora, LoraTerm, Matrix, Value
from engine.graph.recorder import Activation, Ops


def _linear_cost(instruction: Instruction) -> OpCost:
    return OpCost(weights=sum(matrix.outputs * matrix.inputs for matrix in instruction.matrices))


def _experts_cost(instruction: Instruction) -> OpCost:
    chosen = instruction.args["routes"].width // 2
    experts = len(instruction.args["down"].matrices)
    return _linear_cost(instruction)._replace(used_share=chosen / experts)


def _sample_embed(ops: Ops, heads: HeadShape) -> Value:
    return ops.embed(Matrix((("table", 200),), WIDTH, sensitive=True))


def _sample_linear(ops: Ops, heads: HeadShape, inputs: int = WIDTH) -> Value:
    return ops.linear(
        ops.input(inputs), sample_matrix("weight", 48, inputs), sample_vector(48), ops.input(48)
    )


def _sample_add_lora(ops: Ops, heads: HeadShape) -> Value:
    """Adapter 1 changes both parts of a fused linear, and adapter 2 only the second."""
    term = partial(LoraTerm, a="a", b="b", inputs=WIDTH, scale=2.0)
    terms = (
        term(adapter=1, column=0, outputs=40, rank=8),
        term(adapter=1, column=40, outputs=24, rank=20),
        term(adapter=2, column=40, outputs=24, rank=3),
    )
    y = ops.input(64)
    ops.add_lora(y, ops.input(WIDTH), Lora(terms))
    return y


def _sample_experts(
    ops: Ops,
    heads: HeadShape,
    activation: Activation = "silu",
    biased: bool = False,
    weighs_inputs: bool = False,
) -> Value:
    gate_up = Experts(tuple(sample_matrix(f"gate_up.{e}", 2 * WIDE, WIDTH) for e in range(3)))
    down = Experts(tuple(sample_matrix(f"down.{e}", 64, WIDE) for e in range(3)))
    gate_up_bias, down_bias = (
        sample_vector(3 * e.outputs) if biased else None for e in (gate_up, down)
    )
    x = ops.input(WIDTH)
    routes = ops.route(ops.input(3), 2, True)
    return ops.experts(x, routes, gate_up, down, activation, gate_up_bias, down_bias, weighs_inputs)


OPS: dict[str, OpSpec] = {
    "embed": OpSpec(arguments=("table",), samples={"embed": _sample_embed}),
    "linear": OpSpec(
        arguments=("x", "weight", "bias", "residual"),
        samples={"linear": _sample_linear, "wide linear": partial(_sample_linear, inputs=WIDE)},
        sharding=Sharding.LINEAR,
        cost=_linear_cost,
    ),
    "add_lora": OpSpec(arguments=("y", "x", "lora"), samples={"add_lora": _sample_add_lora}),
    "route": OpSpec(
        arguments=("logits", "count", "normalize"),
        samples={
            "route": lambda ops, _: ops.route(ops.input(3), 2, normalize=False),
            "normalised route": lambda ops, _: ops.route(ops.input(3), 2, normalize=True),
            "scaled route": lambda ops, _: ops.route(ops.input(3), 2, True, sample_vector(3)),
        },
        options=("scales",),
    ),
    "sigmoid_route": OpSpec(
        arguments=("logits", "count", "normalize", "bias", "groups", "top_groups"),
        samples={
            "sigmoid_route": lambda ops, _: ops.sigmoid_route(ops.input(3), 1, normalize=False),
            "sigmoid_route in groups": lambda ops, _: ops.sigmoid_route(
                ops.input(12), 3, True, sample_vector(12), groups=4, top_groups=2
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
}
