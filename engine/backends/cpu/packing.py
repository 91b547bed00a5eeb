"""Lays a weight out in the order that the kernels read it, which is the same for every build.

A panel is 16 outputs. It is a run of 64-byte lines that goes through the inputs in order, so that
reading it is one stream. Outputs and inputs are padded with zeros to multiples of 32. The even
panels come first and then the odd ones: a kernel reads one of each at a time, and so has two long
streams, which hardware prefetchers follow better than many short ones.

    float32    a line per input:      [output]
    bfloat16   a line per 2 inputs:   [output, input]   the order that AMX and AVX512-BF16 take
    float16    a line per 2 inputs:   [input, output]
    int8       per 32 inputs, a line of float16 scales then offsets, then 8 of [output, 4 inputs]
    int4       the same with 4 lines, each with 4 inputs in its low nibbles and 4 in its high ones

Rotated weights pad their inputs to blocks of 64. Each group of up to four blocks starts with a line
of float32 scales. The float32 scales of the inputs follow the last panel. A block is:

    rotated_int8   16 lines of [output, 4 inputs]
    rotated_int4   a line of levels, [output, half, run of 32], then 8 lines with nibbles as in int4

GGUF's types pad their inputs to blocks of 64 or 256. A block is a line of float16 scales as
[2, output], its multipliers as [multiplier, output], and the codes of each 32 inputs. Those are
as in int8 or int4. Wider ones then have a line for their fifth bits, or two for their top two:
a byte holds those of the same input of several quads, the first quad's lowest.
"""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from engine.graph.program import Matrix
from engine.weights.formats.blocks import BLOCK_TYPES, Blocks
from engine.weights.formats.format import WeightFormat
from engine.weights.formats.precision import GROUP, Held, Quantized
from engine.weights.formats.rotated import BLOCK, WIDE_GROUP, Rotated
from engine.weights.held import MatrixReader

_PANEL = 16
_STRIP = 32
_LINE_BYTES = 64


def packed_bytes(matrix: Matrix, format: WeightFormat) -> int:
    panels = -(-matrix.outputs // _STRIP) * (_STRIP // _PANEL)
    if format.is_blocks:
        kind = BLOCK_TYPES[format]
        return panels * _PANEL * -(-matrix.inputs // kind.inputs) * kind.bytes
    if not format.is_rotated:
        group_lines = format.bits + format.is_quantized
        return panels * -(-matrix.inputs // GROUP) * group_lines * _LINE_BYTES
    blocks = -(-matrix.inputs // BLOCK)
    lines = -(-matrix.inputs // WIDE_GROUP) + blocks * (16 if format.bits == 8 else 9)
    return panels * lines * _LINE_BYTES + 4 * blocks * BLOCK


def pack(reader: MatrixReader) -> Iterator[memoryview]:
    """Yields the bytes a cache-sized piece at a time, so that no large temporary is made."""
    if reader.format.is_blocks:
        for rows in _panels(reader):
            yield _bytes(
                _pack_blocks(reader.read_blocks(rows), BLOCK_TYPES[reader.format].code_bits)
            )
        return
    if not reader.format.is_rotated:
        for rows in _panels(reader):
            yield _bytes(_pack_unrotated(reader.read(rows), reader.format))
        return
    for rows in _panels(reader):
        rotated = reader.read_rotated(rows)
        yield _bytes(_pack_rotated(rotated))
    yield _bytes(rotated.input_scales)


def _panels(reader: MatrixReader) -> Iterator[Tensor]:
    """Yields the outputs of a few panels at a time, in the order in which they are stored."""
    for parity, piece in itertools.product((0, 1), reader.pieces(multiple=_STRIP)):
        rows = torch.arange(piece.start, piece.stop + -piece.stop % _STRIP)
        yield rows.view(-1, _PANEL)[parity::2].flatten()


def _bytes(lines: Tensor) -> memoryview:
    return lines.flatten().view(torch.uint8).numpy().data


def _pack_unrotated(held: Held, format: WeightFormat) -> Tensor:
    return _pack_codes(held, format) if isinstance(held, Quantized) else _pack_floats(held)


def _pack_floats(weight: Tensor) -> Tensor:
    per_word = 2 if weight.dtype == torch.bfloat16 else 1
    padded = functional.pad(weight, (0, -weight.shape[1] % GROUP))
    words = padded.reshape(len(weight) // _PANEL, _PANEL, -1, per_word)
    return words.transpose(1, 2)


def _pack_codes(weight: Quantized, format: WeightFormat) -> Tensor:
    codes, scales, offsets = weight
    panels = len(codes) // _PANEL
    groups = codes.shape[1]
    header = torch.cat([scales, offsets], -1).view(panels, _PANEL, groups, 2).permute(0, 2, 3, 1)
    quads = codes.view(panels, _PANEL, groups, -1, 4).permute(0, 2, 3, 1, 4)
    if format.bits == 4:
        quads = quads[:, :, 0::2] | quads[:, :, 1::2] << 4
    return torch.cat([header.flatten(2).contiguous().view(torch.uint8), quads.flatten(2)], -1)


def _pack_blocks(weight: Blocks, bits: int) -> Tensor:
    def by_panel(field: Tensor) -> Tensor:
        """Turns [output, block, n] into the bytes of [panel, block, n, output]."""
        lines: Tensor = field.unflatten(0, (-1, _PANEL)).permute(0, 2, 3, 1)
        return lines.contiguous().flatten(2).view(torch.uint8)

    # A word holds the codes of four inputs, so shifting it shifts all four.
    quads = weight.codes.contiguous().view(torch.int32).unflatten(2, (-1, GROUP // 4))
    if bits < 8:
        words = [_interleaved(quads & 0x0F0F0F0F, 4)]
        if bits > 4:
            words.append(_interleaved(quads >> 4 & 0x0F0F0F0F, bits - 4))
        quads = torch.cat(words, -1)
    fields = (weight.scales, weight.multipliers, quads.flatten(2))
    return torch.cat([by_panel(field) for field in fields if field.numel()], -1)


def _interleaved(words: Tensor, bits: int) -> Tensor:
    """Merges neighbouring words whose bytes have only `bits` bits, until the bytes are full."""
    return (
        words if bits == 8 else _interleaved(words[..., ::2] | words[..., 1::2] << bits, 2 * bits)
    )


def _pack_rotated(weight: Rotated) -> Tensor:
    outputs = len(weight.codes)
    blocks = weight.codes.view(outputs, -1, BLOCK)
    if weight.levels is not None:
        quads = blocks.unflatten(2, (-1, 4))
        nibbles = quads[:, :, 0::2] | quads[:, :, 1::2] << 4
        levels = weight.levels.unflatten(1, (-1, 2)).mT
        blocks = torch.cat([levels.flatten(2), nibbles.flatten(2)], -1)
    groups = blocks.view(torch.int32).split(WIDE_GROUP // BLOCK, 1)
    scales = weight.scales.view(torch.int32).split(1, 1)
    parts = [part.flatten(1) for pair in zip(scales, groups, strict=True) for part in pair]
    return torch.cat(parts, 1).view(outputs // _PANEL, _PANEL, -1).mT
