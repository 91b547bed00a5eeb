"""How each of GGUF's quantised types lays out its blocks, and the form that it is read into."""

from collections.abc import Callable

import gguf
import torch
from torch import Tensor
from torch.nn import functional

from engine.weights.formats.blocks import Blocks
from engine.weights.formats.format import WeightFormat
from engine.weights.formats.precision import GROUP, Quantized
from engine.weights.formats.stored import Floats, Rows, Stored, StoredBlocks, StoredGroups
from kvrelay.internal.errors import SetupError

FLOAT_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


def open_type(name: str, content: Rows, inputs: int) -> Stored:
    """Opens a matrix of one type. `content` gives the bytes of its rows."""
    if name in FLOAT_TYPES:
        return Floats(lambda rows: content(rows).view(FLOAT_TYPES[name]))
    kind = gguf.GGMLQuantizationType[name]
    _, block_bytes = gguf.GGML_QUANT_SIZES[kind]

    def blocks(rows: Tensor) -> Tensor:
        return content(rows).reshape(len(rows), -1, block_bytes)

    if name in _BLOCKS:
        format, as_blocks = _BLOCKS[name]
        return StoredBlocks(format, lambda rows: as_blocks(blocks(rows)), inputs)
    if name in _GROUPS:
        format, as_groups = _GROUPS[name]
        return StoredGroups(format, lambda rows: as_groups(blocks(rows)))

    def floats(rows: Tensor) -> Tensor:
        try:
            return torch.from_numpy(gguf.dequantize(content(rows).numpy(), kind))
        except NotImplementedError as error:
            raise SetupError(
                f"GGUF's type {name} is not supported. Use another quantisation, such as Q4_K_M."
            ) from error

    return Floats(floats, WeightFormat.INT8)


def _fields(bytes_: Tensor, bits: int, span: int) -> Tensor:
    """Unpacks small integers. Of each `span` bytes, the lowest bits of all come first."""
    spans = bytes_.unflatten(-1, (-1, span))
    fields = [spans >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
    return torch.stack(fields, -2).flatten(-3)


def _halves(bytes_: Tensor) -> Tensor:
    return bytes_.contiguous().view(torch.float16)


def _small_codes(packed: Tensor) -> Tensor:
    """Unpacks 32 codes of 4 bits. If 4 more bytes come first, those have a fifth bit for each."""
    fifths, nibbles = packed[..., :-16], packed[..., -16:]
    codes = _fields(nibbles, 4, 16)
    return codes | _fields(fifths, 1, 1) << 4 if fifths.shape[-1] else codes


def _with_scale(block: Tensor) -> Blocks:
    return Blocks.of_runs(_small_codes(block[..., 2:]).flatten(1), _halves(block[..., :2])[..., 0])


def _with_scale_and_offset(block: Tensor) -> Quantized:
    scales, offsets = _halves(block[..., :4]).split(1, -1)
    return Quantized(_small_codes(block[..., 4:]).view(len(block), -1, GROUP), scales, offsets)


def _q8_0(block: Tensor) -> Blocks:
    return Blocks.of_runs(block[..., 2:].flatten(1) ^ 128, _halves(block[..., :2])[..., 0])


def _mxfp4(block: Tensor) -> Blocks:
    scales = torch.exp2(block[..., 0].float() - 128)
    return Blocks.of_runs(_small_codes(block[..., 1:]).flatten(1), scales)


def _lone_scale(bytes_: Tensor) -> Tensor:
    return functional.pad(_halves(bytes_), (0, 1))


def _iq4_xs(block: Tensor) -> Blocks:
    scale, high, low, nibbles = block.split([2, 2, 4, 128], -1)
    multipliers = (_fields(low, 4, 1) | _fields(high, 2, 1) << 4).char() - 32
    return Blocks(_fields(nibbles, 4, 16), _lone_scale(scale), multipliers)


def _q3_k(block: Tensor) -> Blocks:
    thirds, pairs, low, high, scale = block.split([32, 64, 8, 4, 2], -1)
    codes = _fields(pairs, 2, 32) | _fields(thirds, 1, 32) << 2
    multipliers = (_fields(low, 4, 8) | _fields(high, 2, 4) << 4).char() - 32
    return Blocks(codes, _lone_scale(scale), multipliers)


def _with_minimums(block: Tensor) -> Blocks:
    """Reads Q4_K, or Q5_K, which has 32 more bytes with a fifth bit for each code."""
    codes = _fields(block[..., -128:], 4, 32)
    if block.shape[-1] > 16 + 128:
        codes |= _fields(block[..., 16:48], 1, 32) << 4
    # Multipliers have 6 bits. The last four of each kind keep their top two beside the first four.
    firsts = block[..., 4:12].unflatten(-1, (2, 4))
    lasts = _fields(block[..., 12:16], 4, 4).unflatten(-1, (2, 4)) | firsts >> 6 << 4
    multipliers = torch.cat([firsts & 63, lasts], -1).flatten(-2).char()
    return Blocks(codes, _halves(block[..., :4]), multipliers)


def _q6_k(block: Tensor) -> Blocks:
    low, high, multipliers, scale = block.split([128, 64, 16, 2], -1)
    codes = _fields(low, 4, 64) | _fields(high, 2, 32) << 4
    return Blocks(codes, _lone_scale(scale), multipliers.view(torch.int8))


# Each function takes bytes as [outputs, blocks, bytes of a block].
_BLOCKS: dict[str, tuple[WeightFormat, Callable[[Tensor], Blocks]]] = {
    "Q8_0": (WeightFormat.Q8_0, _q8_0),
    "Q5_0": (WeightFormat.Q5_0, _with_scale),
    "Q4_0": (WeightFormat.Q4_0, _with_scale),
    "IQ4_NL": (WeightFormat.IQ4_NL, _with_scale),
    "MXFP4": (WeightFormat.MXFP4, _mxfp4),
    "IQ4_XS": (WeightFormat.IQ4_XS, _iq4_xs),
    "Q3_K": (WeightFormat.Q3_K, _q3_k),
    "Q4_K": (WeightFormat.Q4_K, _with_minimums),
    "Q5_K": (WeightFormat.Q5_K, _with_minimums),
    "Q6_K": (WeightFormat.Q6_K, _q6_k),
}
_GROUPS: dict[str, tuple[WeightFormat, Callable[[Tensor], Quantized]]] = {
    "Q4_1": (WeightFormat.INT4, _with_scale_and_offset),
    "Q5_1": (WeightFormat.INT8, _with_scale_and_offset),
}
