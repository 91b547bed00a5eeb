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
    rotated    per 256 inputs, a line of float32 scales, then 64 of [output, 4 inputs]
"""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from engine.graph.program import Matrix
from engine.weights.formats.precision import GROUP, Held, Quantized
from engine.weights.formats.rotation import ROTATED_GROUP, ROTATED_INT8, Rotated
from engine.weights.held import MatrixReader

_PANEL = 16
_STRIP = 32
_LINES_PER_GROUP = {"float32": 32, "bfloat16": 16, "float16": 16, "int8": 9, "int4": 5}


def packed_bytes(matrix: Matrix, format: str) -> int:
    panels = -(-matrix.outputs // _STRIP) * (_STRIP // _PANEL)
    if format == ROTATED_INT8:
        return panels * (matrix.inputs // 4 + matrix.inputs // ROTATED_GROUP) * 64
    return panels * -(-matrix.inputs // GROUP) * _LINES_PER_GROUP[format] * 64


def pack(reader: MatrixReader) -> Iterator[memoryview]:
    """Yields the bytes a cache-sized piece at a time, so that no large temporary is made."""
    for parity, piece in itertools.product((0, 1), reader.pieces(multiple=_STRIP)):
        rows = torch.arange(piece.start, piece.stop + -piece.stop % _STRIP)
        held = reader.read(rows.view(-1, _PANEL)[parity::2].flatten())
        yield _lines(held, reader.format).flatten().numpy().data


def _lines(held: Held, format: str) -> Tensor:
    if isinstance(held, Rotated):
        return _pack_rotated(held)
    return _pack_codes(held, format) if isinstance(held, Quantized) else _pack_floats(held)


def _pack_floats(weight: Tensor) -> Tensor:
    per_word = 2 if weight.dtype == torch.bfloat16 else 1
    padded = functional.pad(weight, (0, -weight.shape[1] % GROUP))
    words = padded.reshape(len(weight) // _PANEL, _PANEL, -1, per_word)
    return words.transpose(1, 2).flatten().view(torch.uint8)


def _pack_codes(weight: Quantized, format: str) -> Tensor:
    codes, scales, offsets = weight
    panels = len(codes) // _PANEL
    groups = codes.shape[1]
    header = torch.cat([scales, offsets], -1).view(panels, _PANEL, groups, 2).permute(0, 2, 3, 1)
    quads = codes.view(panels, _PANEL, groups, -1, 4).permute(0, 2, 3, 1, 4)
    if format == "int4":
        quads = quads[:, :, 0::2] | quads[:, :, 1::2] << 4
    return torch.cat([header.flatten(2).contiguous().view(torch.uint8), quads.flatten(2)], -1)


def _pack_rotated(weight: Rotated) -> Tensor:
    words = torch.cat([weight.scales.view(torch.int32), weight.codes.view(torch.int32)], -1)
    return words.view(len(words) // _PANEL, _PANEL, -1).mT.flatten().view(torch.uint8)
