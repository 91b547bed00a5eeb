"""Cuts a fused linear in two where its parts are quantised differently.

A Q4_K_M file has Q and K in Q4_K, and V often in Q6_K. No one format keeps the codes of both.
"""

import itertools
from dataclasses import replace

from engine.graph.program import Instruction, Matrix, Program, Value
from engine.weights.sources.source import Source


def unfuse_mixed(program: Program, source: Source) -> Program:
    """Returns the program with one linear for each run of parts that share a format."""
    values = [*program.inputs, *(each.out for each in program.instructions if each.out)]
    new_ids = itertools.count(max(value.id for value in values) + 1)
    instructions = list(program.instructions)
    for index in reversed(range(len(instructions))):
        linear = instructions[index]
        runs = _runs(linear.args["weight"], source) if linear.op == "linear" else []
        if len(runs) < 2 or not linear.out or linear.args["residual"]:
            continue
        pieces = [_piece(linear, run, next(new_ids)) for run in runs]
        outs = [piece.out for piece in pieces if piece.out]
        reads = {v for each in instructions for v in each.reads if v.id == linear.out.id}
        moves = {value: _moved(value, outs) for value in reads}
        if all(moves.values()):  # no op reads across a cut
            later = [_reading(each, moves) for each in instructions[index + 1 :]]
            instructions[index:] = [*pieces, *later]
    return replace(program, instructions=tuple(instructions))


def _runs(matrix: Matrix, source: Source) -> list[slice]:
    """Groups a matrix's parts by the format that each is stored in."""
    formats = [
        source.open(n, (size, matrix.inputs), matrix.index).format for n, size in matrix.parts
    ]
    lengths = (len(list(run)) for _, run in itertools.groupby(formats))
    return [slice(*ends) for ends in itertools.pairwise(itertools.accumulate(lengths, initial=0))]


def _piece(linear: Instruction, parts: slice, out_id: int) -> Instruction:
    args = dict(linear.args)
    for key in ("weight", "bias"):
        if args[key]:
            args[key] = replace(args[key], parts=args[key].parts[parts])
    return Instruction("linear", Value(out_id, args["weight"].outputs), args)


def _moved(value: Value, outs: list[Value]) -> Value | None:
    """Returns where some columns of the fused result are among the pieces' results."""
    column = value.column
    for out in outs:
        if 0 <= column <= out.width - value.width:
            return Value(out.id, value.width, column)
        column -= out.width
    return None


def _reading(instruction: Instruction, moves: dict[Value, Value | None]) -> Instruction:
    values = {key: arg for key, arg in instruction.args.items() if isinstance(arg, Value)}
    moved = {key: moves[value] for key, value in values.items() if value in moves}
    return replace(instruction, args={**instruction.args, **moved}) if moved else instruction
