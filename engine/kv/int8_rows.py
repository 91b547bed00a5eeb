"""The rows of an int8 KV cache. A row is one position's key or value in one head.

It has a code for each channel and then a bfloat16 scale, so it is two bytes longer than the head.
A few channels of a key are far larger than the rest, and would leave those too few levels. So keys
are first turned by a Hadamard matrix. Queries are turned alike, and the scores are unchanged.
"""

import torch
from torch import Tensor

from engine.weights.formats.rotated import hadamard

SCALE_BYTES = 2
_TINY = 1e-30


def quantize(kv: Tensor) -> Tensor:
    """Rounds floats of [..., 2, position, dim], keys and then values, to int8 rows."""
    exact = kv.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    keys = exact.select(-3, 0)
    keys.copy_(_rotate(keys))
    least = exact.abs().amax(-1, keepdim=True).clamp_(min=_TINY).div_(127)
    # Rounded up to bfloat16, so that no code passes 127.
    scales = ((least.view(torch.int32) + 0xFFFF) >> 16).to(torch.int16)
    codes = exact.div_(scales.view(torch.bfloat16).float()).round_().to(torch.int8)
    return torch.cat([codes, scales.view(torch.int8)], -1)


def dequantize(rows: Tensor) -> Tensor:
    """Returns the float32 keys and values that rows of [..., 2, position, dim + 2] stand for."""
    scales = rows[..., -SCALE_BYTES:].contiguous().view(torch.bfloat16)
    kv = rows[..., :-SCALE_BYTES] * scales.float()
    keys = kv.select(-3, 0)
    keys.copy_(_rotate(keys))
    return kv


def _rotate(keys: Tensor) -> Tensor:
    """Turns each block of the largest power of two that divides a head. Twice is no turn."""
    dim = keys.shape[-1]
    block = dim & -dim
    return (keys.reshape(-1, block) @ hadamard(block)).view(keys.shape)
