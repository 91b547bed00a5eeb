"""Rewrites a program as one rank's share of it, so that no model knows of ranks.

A linear that feeds attention or a gate keeps some of its outputs. The linear after them keeps the
matching inputs, and so gives a partial sum, which the ranks add up. Each expert is cut as an MLP
is, so the load is even whatever the routes. All else is narrow, and every rank computes it.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from engine.backends.ranks.cuts import Cut
from engine.graph.program import Argument, Experts, Instruction, Matrix, Program, Value, Vector
from engine.weights.formats.precision import GROUP
from kvrelay.internal.errors import SetupError

_Parts = tuple[tuple[str, int], ...]
_GATES = ("silu_mul", "gelu_mul")


@dataclass(frozen=True)
class Share:
    """Its instructions have the numbers that they have in the whole program.

    A cache of [unit, layer, head, ...] is also one of [unit, layer * ranks, head / ranks, ...].
    There a rank's heads are whole layers, so its program just names those, and no kernel changes.
    """

    program: Program
    cuts: dict[str, Cut]  # by the names that the program gives them
    sums: tuple[int, ...]  # the instructions whose results are to be added across the ranks


def split_program(program: Program, rank: int, ranks: int) -> Share:
    """Only rank 0 goes on from the last layer to the logits."""
    check_fit(program, ranks)
    splitter = _Splitter(program, rank, ranks)
    instructions = [splitter.rewrite(*each) for each in enumerate(program.instructions)]
    output = program.output
    if rank:
        end = program.first_sampled_op
        instructions, [output] = instructions[:end], instructions[end].reads
    own = replace(
        program,
        instructions=tuple(instructions),
        output=output,
        layers=program.layers * ranks,
        kv_heads=program.kv_heads // ranks,
    )
    return Share(own, splitter.cuts, tuple(splitter.sums))


def check_fit(program: Program, ranks: int) -> None:
    widths = [each.reads[0].width for each in program.instructions if each.op in _GATES]
    for instruction in program.instructions:
        if instruction.op == "experts":
            widths.append(instruction.matrices[-1].inputs)
    heads, narrowest = program.kv_heads, min(widths)
    sizes = [n for n in range(1, -(-narrowest // GROUP) + 1) if heads % n == 0]
    if ranks not in sizes:
        reason = f"an MLP of width {narrowest} is too narrow"
        if heads % ranks:
            reason = f"it must divide the number of KV heads, which is {heads}"
        raise SetupError(
            f"--tensor-parallel-size {ranks} does not fit this model: {reason}. "
            f"These fit: {', '.join(map(str, sizes))}."
        )


class _Splitter:
    def __init__(self, program: Program, rank: int, ranks: int) -> None:
        self._rank, self._ranks = rank, ranks
        self.cuts: dict[str, Cut] = {}
        self.sums: list[int] = []
        # The columns that this rank keeps of each value that is split.
        self._kept: dict[Value, range] = {}
        for instruction in reversed(program.instructions):
            self._mark(instruction, program.head_dim)
        # By id, the pieces in which an op's result is read: q, k and v, say.
        in_order = sorted(self._kept, key=lambda value: (value.id, value.column))
        self._pieces = {id: list(g) for id, g in itertools.groupby(in_order, lambda v: v.id)}

    def _mark(self, instruction: Instruction, head_dim: int) -> None:
        match instruction.op, instruction.args:
            case "attention" | "store_kv", _:
                values, unit = [*instruction.reads, instruction.out], head_dim
            case op, _ if op in _GATES:
                values, unit = [*instruction.reads, instruction.out], GROUP
            case "rope", (Value() as x, *_) if instruction.out in self._kept:
                values, unit = [x], head_dim
            case "rms_norm", (Value() as x, Vector(parts=((_, size),)), _) if (
                instruction.out in self._kept and size == head_dim
            ):
                values, unit = [x], head_dim
            case _:
                return
        self._kept |= {value: self._share(value.width, unit) for value in values if value}

    def rewrite(self, index: int, instruction: Instruction) -> Instruction:
        out, args = instruction.out, instruction.args
        pieces = self._pieces.get(out.id, []) if out else []
        match instruction.op, args:
            case "linear", (Value() as x, Matrix() as weight, bias, residual) if x in self._kept:
                # One rank adds what must be added once.
                added = (None, None) if self._rank else (bias, residual)
                args = (x, self._cut(weight, [range(weight.outputs)], self._kept[x]), *added)
                self.sums.append(index)
            case "linear", (x, Matrix() as weight, Vector() | None as bias, None) if pieces:
                outputs = [_shifted(self._kept[piece], piece.column) for piece in pieces]
                if bias:
                    bias = replace(bias, parts=self._cut_parts(bias.parts, 1, outputs, range(1)))
                args = (x, self._cut(weight, outputs, range(weight.inputs)), bias, None)
            case "experts", (x, routes, Experts() as gate_up, Experts() as down):
                args = (x, routes, *self._cut_experts(gate_up, down))
                self.sums.append(index)
            case "store_kv", (keys, values, layer):
                args = (keys, values, self._own_layer(layer))
            case "attention", (queries, layer, *rest):
                args = (queries, self._own_layer(layer), *rest)
            case op, _ if bool(pieces) != any(v.id in self._pieces for v in instruction.reads):
                raise SetupError(f"--tensor-parallel-size cannot split this model's {op}.")
        if out and pieces:
            out = replace(out, width=sum(len(self._kept[piece]) for piece in pieces))
        return Instruction(instruction.op, out, tuple(map(self._narrowed, args)))

    def _own_layer(self, layer: Argument) -> int:
        assert isinstance(layer, int)
        return layer * self._ranks + self._rank

    def _share(self, width: int, unit: int) -> range:
        units = -(-width // unit)
        start, stop = (units * rank // self._ranks * unit for rank in (self._rank, self._rank + 1))
        return range(start, min(stop, width))

    def _narrowed(self, arg: Argument) -> Argument:
        if not isinstance(arg, Value) or arg not in self._kept:
            return arg
        before = [piece for piece in self._pieces[arg.id] if piece.column < arg.column]
        return Value(arg.id, len(self._kept[arg]), sum(len(self._kept[piece]) for piece in before))

    def _cut_experts(self, gate_up: Experts, down: Experts) -> tuple[Experts, Experts]:
        inner = self._share(down.inputs, GROUP)
        halves = [inner, _shifted(inner, down.inputs)]
        return (
            Experts(tuple(self._cut(m, halves, range(m.inputs)) for m in gate_up.matrices)),
            Experts(tuple(self._cut(m, [range(m.outputs)], inner) for m in down.matrices)),
        )

    def _cut(self, matrix: Matrix, outputs: Sequence[range], inputs: range) -> Matrix:
        parts = self._cut_parts(matrix.parts, matrix.inputs, outputs, inputs)
        return replace(matrix, parts=parts, inputs=len(inputs))

    def _cut_parts(
        self, parts: _Parts, width: int, outputs: Sequence[range], inputs: range
    ) -> _Parts:
        """`outputs` count through all the parts. A fused tensor gives a cut for each of them."""
        cuts, start = [], 0
        for name, size in parts:
            for wanted in outputs:
                if rows := range(max(wanted.start - start, 0), min(wanted.stop - start, size)):
                    cuts.append(Cut(name, (size, width), rows, inputs))
            start += size
        self.cuts |= {cut.name: cut for cut in cuts}
        return tuple((cut.name, len(cut.outputs)) for cut in cuts)


def _shifted(columns: range, by: int) -> range:
    return range(columns.start + by, columns.stop + by)
