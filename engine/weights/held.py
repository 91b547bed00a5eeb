"""A program's matrices in the form that a back end holds them: floats, or codes and scales."""

from collections.abc import Iterable, Iterator
from functools import cached_property

import torch
from torch import Tensor

from engine.graph.program import Experts, Matrix, Program
from engine.weights.formats.blocks import BLOCK_TYPES, Blocks, quantize_blocks
from engine.weights.formats.format import WeightFormat
from engine.weights.formats.precision import Held, Precision, Quantized, as_floats
from engine.weights.formats.rotated import Rotated, input_scales, quantize_rotated
from engine.weights.formats.stored import Floats, Stored, StoredBlocks
from engine.weights.sources.source import Source

_PIECE_WEIGHTS = 1 << 19  # converted at once, which keeps the temporaries in a core's cache
# The inputs' scales are estimated from so many rows at a matrix's end, and as many in bands.
_SAMPLE_ROWS = 256
_SAMPLE_BANDS = 8


def held_formats(
    program: Program, source: Source, precision: Precision
) -> dict[Matrix, WeightFormat]:
    """Chooses the format that each of a program's matrices is held in.

    Parts that are fused share the widest of their formats, and so do the experts of one op.
    """
    formats = {}
    for matrix in program.matrices:
        parts = _open_parts(source, matrix)
        formats[matrix] = _widest(precision.format_of(matrix, part.format) for part in parts)
    for instruction in program.instructions:
        for experts in (
            arg.matrices for arg in instruction.args.values() if isinstance(arg, Experts)
        ):
            formats |= dict.fromkeys(experts, _widest(formats[matrix] for matrix in experts))
    return formats


def read_held(
    source: Source, matrix: Matrix, format: WeightFormat, device: torch.device | str = "cpu"
) -> Held:
    """Reads a matrix onto a device, a piece at a time, unrotated. Floats are [outputs, inputs]."""
    reader = MatrixReader(source, matrix, format)
    whole: list[Tensor] = []  # a tensor for each field of the format
    for rows in reader.pieces():
        fields = _fields(reader.read(torch.arange(rows.start, rows.stop)))
        if not whole:
            whole = [f.new_empty(matrix.outputs, *f.shape[1:], device=device) for f in fields]
        for target, field in zip(whole, fields, strict=True):
            target[rows.start : rows.stop] = field
    return _held(whole)


def read_rounded(source: Source, matrix: Matrix, format: WeightFormat) -> Tensor:
    """Returns the float32 values that the matrix has once it is held in `format`."""
    reader = MatrixReader(source, matrix, format)
    whole = torch.empty(matrix.outputs, matrix.inputs)
    for rows in reader.pieces():
        numbers = torch.arange(rows.start, rows.stop)
        if format.is_rotated:
            floats = reader.read_rotated(numbers).floats()[:, : matrix.inputs]
        elif format.is_blocks:
            floats = reader.read_blocks(numbers).floats(BLOCK_TYPES[format])[:, : matrix.inputs]
        else:
            floats = as_floats(reader.read(numbers), matrix.inputs)
        whole[rows.start : rows.stop] = floats
    return whole


class MatrixReader:
    """Converts some rows at a time, so that no matrix is ever whole in a wider form."""

    def __init__(self, source: Source, matrix: Matrix, format: WeightFormat) -> None:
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
        return self._read(rows, self.format)

    def read_rotated(self, rows: Tensor) -> Rotated:
        """Does the same for a rotated format."""
        return quantize_rotated(self._floats(rows), self.format.bits, self._input_scales)

    def read_blocks(self, rows: Tensor) -> Blocks:
        """Does the same for a format of blocks. Parts that are stored in it keep their codes."""
        pieces = []
        for part, own in self._by_part(rows):
            if isinstance(part, StoredBlocks) and part.format == self.format:
                pieces.append(part.blocks(own))
            else:
                floats = as_floats(part.read(own, WeightFormat.FLOAT32), self.matrix.inputs)
                pieces.append(quantize_blocks(floats, BLOCK_TYPES[self.format]))
        return Blocks(*_joined([list(piece) for piece in pieces]))

    @cached_property
    def _input_scales(self) -> Tensor:
        if self.matrix.sensitive:  # the columns of embeddings say nothing of the inputs' sizes
            return torch.ones(self.matrix.inputs)
        rows = torch.arange(self.matrix.outputs)
        last_part = rows[-self.matrix.parts[-1][1] :]
        bands = (band[: _SAMPLE_ROWS // _SAMPLE_BANDS] for band in rows.chunk(_SAMPLE_BANDS))
        spread_rows = torch.cat([self._floats(band) for band in bands])
        last_rows = self._floats(last_part[-_SAMPLE_ROWS:])
        return input_scales(spread_rows, last_rows)

    def _floats(self, rows: Tensor) -> Tensor:
        return as_floats(self._read(rows, WeightFormat.FLOAT32), self.matrix.inputs)

    def _read(self, rows: Tensor, format: WeightFormat) -> Held:
        return _held(
            _joined([_fields(part.read(own, format)) for part, own in self._by_part(rows)])
        )

    def _by_part(self, rows: Tensor) -> Iterator[tuple[Stored, Tensor]]:
        """Yields each part that has some of the rows, and their numbers in it. Padding is last."""
        start = 0
        for part, (_, size) in zip(self._parts, self.matrix.parts, strict=True):
            own = rows[(rows >= start) & (rows < start + size)]
            if len(own):
                yield part, own - start
            start += size
        if len(padding := rows[rows >= start]):
            yield Floats(lambda rows: torch.zeros(len(rows), self.matrix.inputs)), padding


def _open_parts(source: Source, matrix: Matrix) -> list[Stored]:
    return [source.open(name, (size, matrix.inputs), matrix.index) for name, size in matrix.parts]


def _fields(held: Held) -> list[Tensor]:
    return [held] if isinstance(held, Tensor) else list(held)


def _joined(pieces: list[list[Tensor]]) -> list[Tensor]:
    """Stacks the rows of some pieces, field by field."""
    return pieces[0] if len(pieces) == 1 else [torch.cat(f) for f in zip(*pieces, strict=True)]


def _held(fields: list[Tensor]) -> Held:
    return fields[0] if len(fields) == 1 else Quantized(*fields)


def _widest(formats: Iterable[WeightFormat]) -> WeightFormat:
    """Returns the format that can serve for all. If any must keep its codes, it is not rotated."""
    distinct = set(formats)
    if len(distinct) > 1:
        distinct = {format.without_blocks() for format in distinct}
    widest = max(distinct, key=lambda format: (format.bits, not format.is_rotated))
    if widest.is_rotated and not all(format.is_rotated for format in distinct):
        return WeightFormat(f"int{widest.bits}")
    return widest
