"""Finds one expert's weights in a checkpoint that stacks all of a layer's experts.

Families ask for `experts.7.gate_proj.weight`, as most checkpoints name it. The others have two
stacks under `experts`, named `gate_up_proj` and `down_proj`, in one of these layouts:

    transformers   [expert, outputs, inputs]. The gate's outputs come before the up's.
    Llama 4        [expert, inputs, outputs]
    gpt-oss        As Llama 4, with a `_bias` of [expert, outputs]. Gate and up take turns.
    MXFP4          As gpt-oss, but `_blocks` of [expert, outputs, inputs / 32, 16] and `_scales` of
                   [expert, outputs, inputs / 32]. A byte is two codes, the lower nibble first.

In the first layout a stack may be of FP8 or int8, beside a stack of scales.
"""

import re
from dataclasses import dataclass
from functools import cache
from typing import Self

import torch
from torch import Tensor

from engine.weights.formats.blocks import Blocks
from engine.weights.formats.format import WeightFormat
from engine.weights.formats.precision import GROUP, Held
from engine.weights.formats.stored import Floats, Stored, StoredBlocks
from engine.weights.sources.layouts import open_weight
from engine.weights.sources.scheme import Scheme
from engine.weights.sources.tensor_files import FLOATS, FileTensor, TensorFiles, mismatch

_EXPERT_TENSOR = re.compile(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj\.(?:weight|bias)")
_SCALES = ("_scale", "_scale_inv")  # after the name of their stack
_BYTES = (torch.float8_e4m3fn, torch.float8_e5m2, torch.int8)


@dataclass(frozen=True)
class StackedExpert:
    """One projection of one expert."""

    files: TensorFiles
    module: str  # that holds the stacks
    index: int
    projection: str  # gate, up or down

    @classmethod
    def find(cls, files: TensorFiles, name: str) -> Self | None:
        """Returns None unless `name` is of an expert, and the checkpoint stacks those."""
        match = _EXPERT_TENSOR.fullmatch(name)
        if match and any(f"{match[1]}.gate_up_proj{end}" in files for end in ("", "_blocks")):
            return cls(files, match[1], int(match[2]), match[3])
        return None

    def bias(self, outputs: int) -> Tensor:
        stacked = self._slice("_bias", (self._stacked(outputs),))
        return stacked.read()[self._rows(outputs)]

    def weight(self, outputs: int, inputs: int, scheme: Scheme | None) -> Stored:
        if f"{self.module}.gate_up_proj_blocks" in self.files:
            return self._mxfp4(outputs, inputs)
        own = self._rows(outputs)
        if not self._is_transposed():
            shape = (self._stacked(outputs), inputs)
            return _SomeRows(open_slice(self.files, scheme, self._stack, self.index, shape), own)
        # Its outputs are columns, which lie all over the slice. So that is read whole, once.
        whole = cache(self._slice("", (inputs, self._stacked(outputs))).read)
        return Floats(lambda rows: whole().index_select(1, own[rows]).T.contiguous())

    @property
    def _stack(self) -> str:
        """The name of the stack that holds this projection."""
        return f"{self.module}.{'down_proj' if self.projection == 'down' else 'gate_up_proj'}"

    def _mxfp4(self, outputs: int, inputs: int) -> Stored:
        groups = (self._stacked(outputs), -(-inputs // GROUP))
        blocks = self._slice("_blocks", (*groups, GROUP // 2), (torch.uint8,))
        exponents = self._slice("_scales", groups, (torch.uint8,))
        own = self._rows(outputs)

        def read(rows: Tensor) -> Blocks:
            pairs = blocks.rows(own[rows])
            codes = torch.stack([pairs & 15, pairs >> 4], -1).flatten(1)
            # The bias is 127, and 1 more since the format's levels are doubled.
            return Blocks.of_runs(codes, torch.exp2(exponents.rows(own[rows]).float() - 128))

        return StoredBlocks(WeightFormat.MXFP4, read, inputs)

    def _is_transposed(self) -> bool:
        """Tells the layout by the two stacks together, since either alone may be square."""
        gate_up, down = (self.files[f"{self.module}.{n}_proj"].shape for n in ("gate_up", "down"))
        return len(down) == 3 and gate_up[1:] == (down[2], 2 * down[1])

    def _stacked(self, outputs: int) -> int:
        """Returns the outputs of the stack that holds this projection."""
        return outputs if self.projection == "down" else 2 * outputs

    def _rows(self, outputs: int) -> Tensor:
        """Returns which of those are this projection's."""
        rows = torch.arange(outputs)
        if self.projection == "down":
            return rows
        second = int(self.projection == "up")
        take_turns = f"{self.module}.gate_up_proj_bias" in self.files
        return 2 * rows + second if take_turns else rows + second * outputs

    def _slice(
        self, suffix: str, shape: tuple[int, ...], dtypes: tuple[torch.dtype, ...] = FLOATS
    ) -> FileTensor:
        return _stack_slice(self.files[self._stack + suffix], self.index, shape, dtypes)


@dataclass(frozen=True)
class _SomeRows:
    """A weight whose outputs are some of another's."""

    whole: Stored
    rows: Tensor

    @property
    def format(self) -> WeightFormat | None:
        return self.whole.format

    def read(self, rows: Tensor, format: WeightFormat) -> Held:
        return self.whole.read(self.rows[rows], format)


def open_slice(
    files: TensorFiles, scheme: Scheme | None, name: str, index: int, shape: tuple[int, int]
) -> Stored:
    """Opens one matrix of a stack. If the stack has scales, its slice of those goes with it."""
    scales = [suffix for suffix in _SCALES if scheme and name + suffix in files]
    module = TensorFiles([])
    module["weight"] = _stack_slice(files[name], index, shape, _BYTES if scales else FLOATS)
    for suffix in scales:
        stack = files[name + suffix]
        module[f"weight{suffix}"] = _stack_slice(stack, index, stack.shape[1:], FLOATS)
    return open_weight(module, scheme, "weight", shape)


def _stack_slice(
    stack: FileTensor, index: int, shape: tuple[int, ...], dtypes: tuple[torch.dtype, ...]
) -> FileTensor:
    """Returns one tensor of a stack, or raises SetupError if it has none of this shape."""
    count = stack.shape[0] if stack.shape else 0
    if stack.shape[1:] != shape or index >= count or stack.dtype not in dtypes:
        kind = "floats" if dtypes == FLOATS else "bytes"
        raise mismatch(stack, f"a stack of at least {index + 1} {kind} of {list(shape)}")
    return stack.sliced(index, index + 1).reshaped(*shape)
