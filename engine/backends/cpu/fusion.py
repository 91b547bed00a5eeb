"""Joins the pairs of instructions for which the CPU has one kernel."""

from collections import Counter
from collections.abc import Iterator

from engine.graph.program import Instruction, Program


def fuse(program: Program) -> Iterator[Instruction]:
    """Yields the instructions, with one in the place of a linear and the activation after it."""
    readers = Counter(value.id for each in program.instructions for value in each.reads)
    readers[program.output.id] += 1
    left = list(reversed(program.instructions))
    while left:
        first = left.pop()
        if left and first.out and readers[first.out.id] == 2 and _is_gated(first, left[-1]):
            gate = left.pop()
            args = {name: first.args[name] for name in ("x", "weight", "bias")}
            args |= {"both": first.out, "gelu": gate.op == "gelu_mul"}
            yield Instruction("gated_linear", gate.out, args)
        elif left and first.out and readers[first.out.id] == 1 and _has_gelu(first, left[-1]):
            args = {name: first.args[name] for name in ("x", "weight", "bias")}
            gelu = left.pop()
            args |= {"approximate": gelu.op == "tanh_gelu"}
            yield Instruction("gelu_linear", gelu.out, args)
        else:
            yield first


def _has_gelu(linear: Instruction, gelu: Instruction) -> bool:
    """Whether `gelu` takes all of a linear that adds no residual.

    The linear must change the width, or the plan could give the result the buffer of its input.
    """
    is_gelu = gelu.op in ("gelu", "tanh_gelu")
    if linear.op != "linear" or not is_gelu or gelu.args["x"] != linear.out:
        return False
    return linear.args["residual"] is None and linear.args["x"].width != gelu.args["x"].width


def _is_gated(linear: Instruction, gate: Instruction) -> bool:
    """Whether `gate` takes the two halves of a linear that adds no residual."""
    if linear.op != "linear" or gate.op not in ("silu_mul", "gelu_mul") or not linear.out:
        return False
    half = linear.out.width // 2
    halves = linear.out.split(half, linear.out.width - half)
    return linear.args["residual"] is None and [gate.args["gate"], gate.args["up"]] == halves
