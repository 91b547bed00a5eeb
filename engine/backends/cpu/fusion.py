"""Turns a program into the native graph's calls, some of which stand for two instructions."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from engine.graph.program import Argument, Instruction, Program


class Call(NamedTuple):
    method: str  # of _native.Graph
    operands: tuple[Argument, ...]


def native_calls(program: Program) -> Iterator[Call]:
    readers = Counter(value.id for each in program.instructions for value in each.reads)
    readers[program.output.id] += 1
    left = list(reversed(program.instructions))
    while left:
        each = left.pop()
        if left and each.out and readers[each.out.id] == 2 and _is_gated_linear(each, left[-1]):
            gate = left.pop()
            x, weight, bias, _ = each.args
            yield Call("gated_linear", (gate.out, each.out, x, weight, bias, gate.op == "gelu_mul"))
        else:
            yield Call(each.op, (each.out, *each.args) if each.out else each.args)


def _is_gated_linear(linear: Instruction, gate: Instruction) -> bool:
    if linear.op != "linear" or gate.op not in ("silu_mul", "gelu_mul") or not linear.out:
        return False
    half, residual = linear.out.width // 2, linear.args[-1]
    return residual is None and gate.reads == linear.out.split(half, linear.out.width - half)
