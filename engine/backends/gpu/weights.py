"""Puts a program's matrices on the card, one at a time, in the layouts that the kernels read.

Floats are [outputs, inputs]. Codes are int32 [outputs, groups, bits]: a group of 32 fills `bits`
words, and slot s of word w is its input s * bits + w, so that one shift of the words yields
neighbouring inputs. The matrices of experts are stacked along the outputs.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from engine.backends.gpu.device import Device
from engine.graph.program import Experts, Matrix, Program
from engine.weights.formats.format import WeightFormat
from engine.weights.formats.precision import DTYPES, GROUP, Held, Precision, Quantized
from engine.weights.held import held_formats, read_held
from engine.weights.lora import lora_bytes
from engine.weights.sources.source import Source


class Weight(NamedTuple):
    data: Tensor
    scaling: Tensor | None  # int32 [outputs, groups]: a float16 scale, and an offset above it
    bits: int  # 0 for floats
    outputs: int  # of one expert
    inputs: int

    def floats(self, rows: Tensor | slice) -> Tensor:
        """Returns some rows, dequantised if they are codes."""
        if self.scaling is None:
            return self.data[rows]
        shifts = torch.arange(0, 32, self.bits, dtype=torch.int32, device=self.data.device)
        codes = (self.data[rows][:, :, None] >> shifts[:, None] & 2**self.bits - 1).flatten(2)
        scales, offsets = self.scaling[rows][..., None].view(torch.float16).float().chunk(2, -1)
        values: Tensor = codes * scales + offsets
        return values.flatten(1)[:, : self.inputs]


class LibraryInt4(NamedTuple):
    """The operands of Device.int4_matmul."""

    codes: Tensor
    group: int
    scales: Tensor
    zeros: Tensor


def weight_bytes(program: Program, precision: Precision, source: Source) -> int:
    def size(matrix: Matrix, format: WeightFormat) -> int:
        if not format.is_quantized:
            return matrix.outputs * matrix.inputs * DTYPES[format].itemsize
        return matrix.outputs * -(-matrix.inputs // GROUP) * (4 * format.bits + 4)

    matrices = sum(size(*each) for each in held_formats(program, source, precision).items())
    return matrices + lora_bytes(program, DTYPES[precision.dtype])


def upload_weights(
    program: Program, source: Source, precision: Precision, device: Device
) -> dict[Matrix | Experts, Weight | LibraryInt4]:
    formats = held_formats(program, source, precision)
    tables = {each.args["table"] for each in program.calls("embed")}

    def read(matrix: Matrix) -> Held:
        return read_held(source, matrix, formats[matrix], device.torch)

    def upload_matrix(matrix: Matrix) -> Weight | LibraryInt4:
        held = read(matrix)
        format = formats[matrix]
        if device.has_int4_matmul and format.bits == 4 and matrix not in tables:
            assert isinstance(held, Quantized)
            library = _for_library(held, matrix, DTYPES[precision.dtype], device)
            if library:
                return library
        return _lay_out(held, matrix, format)

    def upload_experts(experts: Experts) -> Weight:
        stacks: list[Tensor] = []
        for index, matrix in enumerate(experts.matrices):
            one = _lay_out(read(matrix), matrix, formats[matrix])
            fields = [field for field in (one.data, one.scaling) if field is not None]
            stacks = stacks or [f.new_empty(len(experts.matrices), *f.shape) for f in fields]
            for stack, field in zip(stacks, fields, strict=True):
                stack[index] = field
        data, *scaling = (stack.flatten(0, 1) for stack in stacks)
        return one._replace(data=data, scaling=scaling[0] if scaling else None)

    args = (arg for instruction in program.instructions for arg in instruction.args.values())
    return {
        arg: upload_matrix(arg) if isinstance(arg, Matrix) else upload_experts(arg)
        for arg in dict.fromkeys(arg for arg in args if isinstance(arg, Matrix | Experts))
    }


def _lay_out(held: Held, matrix: Matrix, format: WeightFormat) -> Weight:
    if isinstance(held, Tensor):
        return Weight(held, None, 0, matrix.outputs, matrix.inputs)
    bits = format.bits
    slots = held.codes.unflatten(2, (-1, bits)).transpose(2, 3)  # [output, group, word, slot]
    words = (_nibbles(slots) if bits == 4 else slots).contiguous().view(torch.int32)[..., 0]
    scaling = torch.cat([held.scales, held.offsets], -1).view(torch.int32)[..., 0]
    return Weight(words, scaling, bits, matrix.outputs, matrix.inputs)


def _for_library(
    held: Quantized, matrix: Matrix, dtype: torch.dtype, device: Device
) -> LibraryInt4 | None:
    """Lays int4 out for the vendor. None if the size is odd, or zero is not a level."""
    if matrix.inputs % 128 or matrix.outputs % 16:
        return None
    scales, offsets = held.scales[..., 0].T.float(), held.offsets[..., 0].T.float()
    levels = (-offsets / scales).nan_to_num()
    zeros = levels.round().clamp(0, 15)
    if (levels - zeros).abs().max() > 0.02:  # more than float16 rounds an offset by
        return None
    codes = device.pack_int4(_nibbles(held.codes.flatten(1)).contiguous())
    return LibraryInt4(codes, GROUP, scales.to(dtype).contiguous(), zeros.char().contiguous())


def _nibbles(codes: Tensor) -> Tensor:
    return codes[..., 0::2] | codes[..., 1::2] << 4
