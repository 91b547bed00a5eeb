"""A program's matrices in the form that a back end holds them: floats, or codes and scales."""

from collections.abc import Iterator

import torch
from torch import Tensor

from engine.graph.program import Experts, Matrix, Program
from engine.weights.formats.precision import (
    CODE_BITS,
    DTYPES,
    Held,
    Precision,
    Quantized,
    as_floats,
    hold,
)
from engine.weights.formats.rotation import ROTATED_GROUP, ROTATED_INT8, Rotated
from engine.weights.formats.stored import Stored
from engine.weights.sources.source import Source

_PIECE_WEIGHTS = 1 << 19  # converted at once, which keeps the temporaries in a core's cache


def held_formats(program: Program, source: Source, precision: Precision) -> dict[Matrix, str]:
    """Chooses the format that each of a program's matrices is held in.

    Parts that are fused share the widest of their formats, and so do the experts of one op.
    """
    formats = {}
    for matrix in program.matrices:
        parts = _open_parts(source, matrix)
        formats[matrix] = max((precision.format_of(matrix, p.format) for p in parts), key=_bits)
        if precision.rotated and formats[matrix] == "int8" and _can_rotate(matrix, parts):
            formats[matrix] = ROTATED_INT8
    for instruction in program.instructions:
        for experts in (
            arg.matrices for arg in instruction.args.values() if isinstance(arg, Experts)
        ):
            formats |= dict.fromkeys(experts, max((formats[m] for m in experts), key=_bits))
    return formats


def read_held(
    source: Source, matrix: Matrix, format: str, device: torch.device | str = "cpu"
) -> Held:
    """Reads a matrix onto a device, a piece at a time. Floats are [outputs, inputs]."""
    reader = MatrixReader(source, matrix, format)
    whole: list[Tensor] = []  # a tensor for each field of the format
    for rows in reader.pieces():
        fields = _fields(reader.read(torch.arange(rows.start, rows.stop)))
        if not whole:
            whole = [f.new_empty(matrix.outputs, *f.shape[1:], device=device) for f in fields]
        for target, field in zip(whole, fields, strict=True):
            target[rows.start : rows.stop] = field
    return _held(whole, format)


def read_rounded(source: Source, matrix: Matrix, format: str) -> Tensor:
    """Returns the float32 values that the matrix has once it is held in `format`."""
    reader = MatrixReader(source, matrix, format)
    whole = torch.empty(matrix.outputs, matrix.inputs)
    for rows in reader.pieces():
        held = reader.read(torch.arange(rows.start, rows.stop))
        whole[rows.start : rows.stop] = as_floats(held, matrix.inputs)
    return whole


class MatrixReader:
    """Converts some rows at a time, so that no matrix is ever whole in a wider form."""

    def __init__(self, source: Source, matrix: Matrix, format: str) -> None:
        self.matrix = matrix
        self.format = format
        self._parts = _open_parts(source, matrix)

    def pieces(self, multiple: int = 1) -> Iterator[range]:
        """Cuts the outputs into runs that are worth converting at once."""
        outputs = self.matrix.outputs
        step = max(1, _PIECE_WEIGHTS // self.matrix.inputs // multiple) * multiple
        return (range(start, min(start + step, outputs)) for start in range(0, outputs, step))

    def read(self, rows: Tensor) -> Held:
        """Converts some rows, which ascend and lie within one piece.

        Any beyond the last output are padding, and are zero.
        """
        blocks = []
        start = 0
        for part, (_, size) in zip(self._parts, self.matrix.parts, strict=True):
            own = rows[(rows >= start) & (rows < start + size)]
            if len(own):
                blocks.append(_fields(part.read(own - start, self.format)))
            start += size
        padding = int((rows >= start).sum())
        if padding:
            blocks.append(_fields(hold(torch.zeros(padding, self.matrix.inputs), self.format)))
        fields = (
            blocks[0] if len(blocks) == 1 else [torch.cat(f) for f in zip(*blocks, strict=True)]
        )
        return _held(fields, self.format)


def _open_parts(source: Source, matrix: Matrix) -> list[Stored]:
    return [source.open(name, (size, matrix.inputs), matrix.index) for name, size in matrix.parts]


def _fields(held: Held) -> list[Tensor]:
    return [held] if isinstance(held, Tensor) else list(held)


def _held(fields: list[Tensor], format: str) -> Held:
    if format in DTYPES:
        return fields[0]
    return Rotated(*fields) if format == ROTATED_INT8 else Quantized(*fields)


def _can_rotate(matrix: Matrix, parts: list[Stored]) -> bool:
    """Whether a matrix may be held as rotated int8.

    A checkpoint's own codes must be kept, and embeddings are read a row at a time.
    """
    from_floats = all(part.format is None for part in parts)
    return from_floats and not matrix.sensitive and matrix.inputs % ROTATED_GROUP == 0


def _bits(format: str) -> int:
    """Ranks formats by width. Plain int8 is above rotated, since any matrix can take it."""
    return 7 if format == ROTATED_INT8 else CODE_BITS.get(format, 16)
