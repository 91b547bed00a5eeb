"""The tensors in which each kind of checkpoint keeps a module's weight.

With n codes in an int32, lowest bits first, and g groups of inputs:

    AWQ         qweight [inputs, outputs / n], qzeros [g, outputs / n], scales [g, outputs]
                A word holds its outputs in the order 0, 2, 4, 6, 1, 3, 5, 7.
    GPTQ        qweight [inputs / n, outputs], qzeros and scales as above but in order,
                and g_idx [inputs], each input's group
    packed      weight_packed [outputs, inputs / n], weight_scale [outputs, g], and perhaps
                weight_zero_point [outputs / n, g] and weight_g_idx. Signed, plus half the range.
    bytes       weight [outputs, inputs] in int8 or FP8, with a scale for each block of any size
"""

import math
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from engine.weights.formats.format import WeightFormat
from engine.weights.formats.stored import Codes, Floats, Rows, Stored
from engine.weights.sources.scheme import Scheme
from engine.weights.sources.tensor_files import FLOATS, FileTensor, TensorFiles, mismatch
from kvrelay.internal.errors import SetupError

_WORDS = (torch.int32,)
_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
_TRANSPOSED = ".mm_input_projection_weight"  # Gemma 3's projector is [inputs, outputs]
_AWQ_PLACES = torch.tensor([0, 4, 1, 5, 2, 6, 3, 7])  # the nibble of each of a word's outputs


def open_weight(
    files: TensorFiles, scheme: Scheme | None, name: str, shape: tuple[int, int]
) -> Stored:
    """Opens a weight in any layout. It checks shapes, and reads only the inputs' groups."""
    if scheme:
        module = _Module(files, scheme, name.removesuffix("weight"), *shape)
        if scheme.method == "awq" and module.has("qweight"):
            return module.awq()
        if scheme.method == "gptq" and module.has("qweight"):
            return module.gptq()
        if scheme.method == "compressed-tensors" and module.has("weight_packed"):
            return module.packed()
        if scheme.method == "compressed-tensors" and files[name].dtype == torch.int8:
            return module.int8()
        if files[name].dtype in _FP8:
            return module.fp8()
    elif _looks_quantized(files, name):
        raise SetupError(
            f"{name} is quantised, but config.json has no quantization_config. Use the config.json "
            "that came with the weights, or an AWQ, GPTQ, compressed-tensors or FP8 checkpoint. "
            "ModelOpt's, which have an hf_quant_config.json, are not supported."
        )
    if name.endswith(_TRANSPOSED):
        return Floats(_columns(files.expect(name, shape[::-1])))
    tensor = files[name]
    if len(tensor.shape) > 3 and (tensor.shape[0], math.prod(tensor.shape[1:])) == shape:
        # A tower's convolution, whose windows do not overlap, is a linear of each patch.
        return Floats(files.expect(name, tensor.shape).reshaped(*shape).rows)
    return Floats(files.expect(name, shape).rows)


def _looks_quantized(files: TensorFiles, name: str) -> bool:
    keys = ("qweight", "scales", "weight_scale", "weight_scale_inv")
    return any(name.removesuffix("weight") + key in files for key in keys)


class _Module:
    """The tensors of one quantised linear. It has a method that opens each layout."""

    def __init__(
        self, files: TensorFiles, scheme: Scheme, prefix: str, outputs: int, inputs: int
    ) -> None:
        self._files = files
        self._scheme = scheme
        self._prefix = prefix
        self._outputs = outputs
        self._inputs = inputs

    def has(self, key: str) -> bool:
        return self._prefix + key in self._files

    def awq(self) -> Stored:
        def by_output(words: FileTensor) -> Rows:
            whole = cache(words.read)
            return lambda rows: _picked(whole().T, rows // 8, 4 * _AWQ_PLACES[rows % 8], 4)

        words = _count(self._outputs, 8)
        scales = self._scales_by_group()
        codes = self._expect("qweight", self._inputs, words)
        zeros = self._expect("qzeros", scales.shape[0], words)
        groups = self._groups("g_idx", scales, scales.shape[0])
        return Codes(4, by_output(codes), _columns(scales), by_output(zeros), groups)

    def gptq(self) -> Stored:
        bits = self._bits("qweight", 0)
        scales = self._scales_by_group()
        per_word = 32 // bits
        words = _columns(self._expect("qweight", _count(self._inputs, per_word), self._outputs))
        zero_words = self._expect("qzeros", scales.shape[0], _count(self._outputs, per_word))
        # Added to whole words, as it was subtracted: a zero of 0 has borrowed from its neighbour.
        ones = self._scheme.zeros_less_one * (0x11111111 if bits == 4 else 0x01010101)
        return Codes(
            bits,
            lambda rows: _unpacked(words(rows), bits)[:, : self._inputs],
            _columns(scales),
            _packed_by_output(cache(lambda: (zero_words.read().long() + ones).T), bits),
            self._groups("g_idx", scales, scales.shape[0]),
        )

    def packed(self) -> Stored:
        bits = self._bits("weight_packed", 1)
        words = self._expect("weight_packed", self._outputs, _count(self._inputs, 32 // bits))
        scales = self._block_scales("weight_scale")
        return Codes(
            bits,
            lambda rows: _unpacked(words.rows(rows), bits)[:, : self._inputs],
            self._by_block(scales),
            self._zero_points(scales, bits),
            self._groups("weight_g_idx", scales, scales.shape[1]),
        )

    def int8(self) -> Stored:
        values = self._expect("weight", self._outputs, self._inputs, dtypes=(torch.int8,))
        scales = self._block_scales("weight_scale")
        return Codes(
            8,
            lambda rows: values.rows(rows).view(torch.uint8) ^ 128,
            self._by_block(scales),
            self._zero_points(scales, 8),
            self._groups("weight_g_idx", scales, scales.shape[1]),
        )

    def fp8(self) -> Stored:
        values = self._expect("weight", self._outputs, self._inputs, dtypes=_FP8)
        # Despite its name, weight_scale_inv multiplies too.
        key = "weight_scale_inv" if self.has("weight_scale_inv") else "weight_scale"
        blocks = self._block_scales(key)
        scales = self._by_block(blocks)
        groups = self._groups("weight_g_idx", blocks, blocks.shape[1])

        def floats(rows: Tensor) -> Tensor:
            return values.rows(rows).float() * scales(rows).float().index_select(1, groups)

        return Floats(floats, WeightFormat.INT8)  # its levels are not evenly spaced

    def _expect(
        self, key: str, *shape: int, dtypes: tuple[torch.dtype, ...] = _WORDS
    ) -> FileTensor:
        return self._files.expect(self._prefix + key, shape, dtypes)

    def _bits(self, key: str, axis: int) -> int:
        """Infers the codes' width from a tensor's shape, since one checkpoint may mix widths."""
        words = self._files[self._prefix + key].shape[axis : axis + 1]
        return 8 if words == (_count(self._inputs, 4),) else 4

    def _scales_by_group(self) -> FileTensor:
        count = self._files[self._prefix + "scales"].shape[:1] or (1,)
        return self._expect("scales", *count, self._outputs, dtypes=FLOATS)

    def _block_scales(self, key: str) -> FileTensor:
        """Returns the scales as [blocks of outputs, groups of inputs]."""
        scales = self._files[self._prefix + key]
        if len(scales.shape) > 2 or scales.dtype not in FLOATS:
            raise mismatch(scales, "a matrix of floats")
        return scales.reshaped(*(*scales.shape, 1, 1)[:2])

    def _by_block(self, blocks: FileTensor) -> Rows:
        height = _span(self._outputs, blocks.shape[0], (1, *self._scheme.block_heights), blocks)
        return lambda rows: blocks.rows(rows // height)

    def _zero_points(self, scales: FileTensor, bits: int) -> Rows:
        key = "weight_zero_point"
        middle = 1 << (bits - 1)
        blocks, groups = scales.shape
        if self._scheme.symmetric and not self.has(key):
            return lambda rows: torch.full((len(rows), groups), middle)
        zeros = self._files[self._prefix + key]
        if zeros.dtype == torch.int32:
            words = self._expect(key, _count(self._outputs, 32 // bits), groups)
            return _packed_by_output(cache(words.read), bits)
        if zeros.dtype != torch.int8 or zeros.size != blocks * groups:
            raise mismatch(zeros, "an integer for each scale")
        signed = self._by_block(zeros.reshaped(blocks, groups))
        return lambda rows: signed(rows).int() + middle

    def _groups(self, key: str, scales: FileTensor, count: int) -> Tensor:
        """Returns each input's group: as the tensor `key` lists them, or else in order."""
        if self.has(key) or (self._scheme.reordered and count > 1):
            listed = self._expect(key, self._inputs, dtypes=(torch.int32, torch.int64))
            groups = listed.read().long()
            if groups.min() >= 0 and groups.max() < count:
                return groups
            if not (groups == -1).all():  # as compressed-tensors leaves one that it never set
                raise mismatch(listed, f"group numbers below {count}")
        return torch.arange(self._inputs) // _span(
            self._inputs, count, self._scheme.group_sizes, scales
        )


def _span(length: int, count: int, sizes: tuple[int, ...], scales: FileTensor) -> int:
    """Returns the size that cuts `length` into `count` runs, of which the last may be short."""
    fitting = [size for size in (length, *sizes) if _count(length, size) == count]
    if not fitting:
        raise mismatch(scales, f"a scale for every {' or '.join(map(str, (*sizes, length)))}")
    return min(fitting)


def _count(length: int, size: int) -> int:
    return -(-length // size)


def _columns(tensor: FileTensor) -> Rows:
    """Serves columns as rows. They lie all over the tensor, so it is read whole, once."""
    whole = cache(tensor.read)
    return lambda rows: whole().index_select(1, rows).T.contiguous()


def _unpacked(words: Tensor, bits: int) -> Tensor:
    octets = words.flatten().view(torch.uint8).view(len(words), -1)
    return octets if bits == 8 else torch.stack([octets & 15, octets >> 4], -1).flatten(1)


def _packed_by_output(words: Callable[[], Tensor], bits: int) -> Rows:
    per_word = 32 // bits
    return lambda rows: _picked(words(), rows // per_word, rows % per_word * bits, bits)


def _picked(words: Tensor, rows: Tensor, shifts: Tensor, bits: int) -> Tensor:
    return (words[rows] >> shifts[:, None].int() & (1 << bits) - 1).byte()
