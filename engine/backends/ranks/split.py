"""Rewrites a program as one rank's share of it, so that no model knows of ranks.

A linear that feeds attention or a gate keeps some of its outputs. The linear after them keeps the
matching inputs, and so gives a partial sum, which the ranks add up. Each expert is cut as an MLP
is, so the load is even whatever the routes. All else is narrow, and every rank computes it.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from engine.backends.ranks.cuts import Cut
from engine.graph.ops import CacheAccess, Sharding, spec_of
from engine.graph.program import Argument, Experts, Instruction, Matrix, Program, Value, Vector
from engine.weights.formats.precision import GROUP
from kvrelay.internal.errors import SetupError

_Parts = tuple[tuple[str, int], ...]


@dataclass(frozen=True)
class Shard:
    """One rank's part of a program. Its instructions have the numbers that they have in the whole.

    A cache of [unit, layer, head, ...] is also one of [unit, layer * ranks, head / ranks, ...].
    There a rank's heads are whole layers, so its program just names those, and no kernel changes.
    """

    program: Program
    cuts: dict[str, Cut]  # by the names that the program gives them
    sums: tuple[int, ...]  # the instructions whose results are to be added across the ranks


def split_program(program: Program, rank: int, ranks: int) -> Shard:
    """Returns one rank's shard. Only rank 0 goes on from the last layer to the logits."""
    check_fit(program, ranks)
    splitter = _Splitter(program, rank, ranks)
    instructions = [splitter.rewrite(*each) for each in enumerate(program.instructions)]
    output = program.output
    if rank:
        end = program.first_sampled_op
        output = instructions[end].args["x"]
        instructions = instructions[:end]
    own = replace(
        program,
        instructions=tuple(instructions),
        output=output,
        layers=program.layers * ranks,
        kv_heads=program.kv_heads // ranks,
    )
    return Shard(own, splitter.cuts, tuple(splitter.sums))


def check_fit(program: Program, ranks: int) -> None:
    """Raises SetupError, with the sizes that do fit, if a program cannot go over `ranks`."""
    if program.cache.states or program.cache.shapes:
        what = "recurrent layers" if program.cache.states else "heads of two shapes"
        raise SetupError(f"--tensor-parallel-size must be 1 for a model with {what}.")
    widths = []  # of each MLP and expert
    for instruction in program.instructions:
        sharding = spec_of(instruction).sharding
        if sharding is Sharding.CHANNELS:
            widths += [value.width for value in instruction.reads]
        elif sharding is Sharding.EXPERTS:
            widths.append(instruction.args["down"].inputs)
    heads = program.kv_heads
    narrowest = min(widths)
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
    """Finds the values that ranks divide, and rewrites instructions for one rank."""

    def __init__(self, program: Program, rank: int, ranks: int) -> None:
        self._rank = rank
        self._ranks = ranks
        self.cuts: dict[str, Cut] = {}
        self.sums: list[int] = []
        # The columns that this rank keeps of each value that is split.
        self._kept: dict[Value, range] = {}
        self._divided: set[int] = set()  # the instructions that work on such values
        for index, instruction in reversed(list(enumerate(program.instructions))):
            self._mark(index, instruction, program.head_dim)
        # By id, the pieces in which an op's result is read: q, k and v, say.
        in_order = sorted(self._kept, key=lambda value: (value.id, value.column))
        self._pieces = {id: list(g) for id, g in itertools.groupby(in_order, lambda v: v.id)}

    def _mark(self, index: int, instruction: Instruction, head_dim: int) -> None:
        """Notes the values that an instruction divides. Later instructions come first."""
        match spec_of(instruction).sharding:
            case Sharding.HEADS:
                values = [*instruction.reads, instruction.out]
                unit = head_dim
            case Sharding.CHANNELS:
                values = [*instruction.reads, instruction.out]
                unit = GROUP
            case Sharding.FOLLOWS_HEADS if instruction.out in self._kept:
                vectors = (arg for arg in instruction.args.values() if isinstance(arg, Vector))
                if any(vector.size != head_dim for vector in vectors):
                    return  # it spans several heads
                values = [instruction.args["x"]]
                unit = head_dim
            case _:
                return
        self._divided.add(index)
        self._kept |= {value: self._share(value.width, unit) for value in values if value}

    def rewrite(self, index: int, instruction: Instruction) -> Instruction:
        """Returns this rank's form of an instruction, or refuses its op by name."""
        spec = spec_of(instruction)
        out = instruction.out
        args = dict(instruction.args)
        pieces = self._pieces.get(out.id, []) if out else []
        reads_divided = any(value.id in self._pieces for value in instruction.reads)
        is_linear = spec.sharding is Sharding.LINEAR

        if index in self._divided:
            if spec.cache is not CacheAccess.NONE:
                args["layer"] = args["layer"] * self._ranks + self._rank
            if sinks := args.get("sinks"):
                args["sinks"] = self._cut_vector(sinks, [self._share(sinks.size, 1)])
        elif is_linear and args["x"] in self._kept and not pieces:
            args |= self._keep_inputs(args["weight"], self._kept[args["x"]])
            self.sums.append(index)
        elif is_linear and pieces and not reads_divided and args["residual"] is None:
            args |= self._keep_outputs(args["weight"], args["bias"], pieces)
        elif pieces or reads_divided:
            raise SetupError(f"--tensor-parallel-size cannot split this model's {instruction.op}.")
        elif spec.sharding is Sharding.EXPERTS:
            args = self._cut_experts(**args)
            self.sums.append(index)

        if out and pieces:
            out = replace(out, width=sum(len(self._kept[piece]) for piece in pieces))
        narrowed = {name: self._narrowed(arg) for name, arg in args.items()}
        return Instruction(instruction.op, out, narrowed)

    def _keep_inputs(self, weight: Matrix, inputs: range) -> dict[str, Argument]:
        """Returns the arguments that change in a row-parallel linear, which gives a partial sum."""
        changes: dict[str, Argument] = {
            "weight": self._cut(weight, [range(weight.outputs)], inputs)
        }
        if self._rank:  # rank 0 adds what must be added once
            changes |= {"bias": None, "residual": None}
        return changes

    def _keep_outputs(
        self, weight: Matrix, bias: Vector | None, pieces: list[Value]
    ) -> dict[str, Argument]:
        """Returns the arguments that change in a column-parallel linear."""
        outputs = [_shifted(self._kept[piece], piece.column) for piece in pieces]
        if bias:
            bias = self._cut_vector(bias, outputs)
        return {"weight": self._cut(weight, outputs, range(weight.inputs)), "bias": bias}

    def _share(self, width: int, unit: int) -> range:
        """Returns this rank's columns of `width`, cut at multiples of `unit`."""
        units = -(-width // unit)
        start, stop = (units * rank // self._ranks * unit for rank in (self._rank, self._rank + 1))
        return range(start, min(stop, width))

    def _narrowed(self, arg: Argument) -> Argument:
        """Returns a value as it lies in this rank's narrower buffer."""
        if not isinstance(arg, Value) or arg not in self._kept:
            return arg
        before = [piece for piece in self._pieces[arg.id] if piece.column < arg.column]
        return Value(arg.id, len(self._kept[arg]), sum(len(self._kept[piece]) for piece in before))

    def _cut_experts(self, gate_up: Experts, down: Experts, **args: Any) -> dict[str, Any]:
        """Returns this rank's form of all the arguments of `experts`."""
        inner = self._share(down.inputs, GROUP)
        halves = [inner, _shifted(inner, down.inputs)]
        if bias := args.get("gate_up_bias"):
            starts = range(0, bias.size, down.inputs)
            args["gate_up_bias"] = self._cut_vector(bias, [_shifted(inner, by) for by in starts])
        if self._rank:  # rank 0 adds what must be added once
            args.pop("down_bias", None)
        gate_ups = (self._cut(m, halves, range(m.inputs)) for m in gate_up.matrices)
        downs = (self._cut(m, [range(m.outputs)], inner) for m in down.matrices)
        return args | {"gate_up": Experts(tuple(gate_ups)), "down": Experts(tuple(downs))}

    def _cut_vector(self, vector: Vector, kept: Sequence[range]) -> Vector:
        return replace(vector, parts=self._cut_parts(vector.parts, 1, kept, range(1)))

    def _cut(self, matrix: Matrix, outputs: Sequence[range], inputs: range) -> Matrix:
        parts = self._cut_parts(matrix.parts, matrix.inputs, outputs, inputs)
        return replace(matrix, parts=parts, inputs=len(inputs))

    def _cut_parts(
        self, parts: _Parts, width: int, outputs: Sequence[range], inputs: range
    ) -> _Parts:
        """Cuts stacked tensors. `outputs` count through them all, and each range gives a cut."""
        cuts: list[Cut] = []
        start = 0
        for name, size in parts:
            for wanted in outputs:
                if rows := range(max(wanted.start - start, 0), min(wanted.stop - start, size)):
                    cuts.append(Cut(name, (size, width), rows, inputs))
            start += size
        self.cuts |= {cut.name: cut for cut in cuts}
        return tuple((cut.name, len(cut.outputs)) for cut in cuts)


def _shifted(columns: range, by: int) -> range:
    return range(columns.start + by, columns.stop + by)
