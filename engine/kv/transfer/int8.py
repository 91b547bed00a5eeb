"""KV as 8-bit integers, for the wire.

A few channels of the keys are far larger than the rest, and so are a few positions. So each value
is scaled by a factor for its channel and one for its position.
"""

import torch
from torch import Tensor

_TINY = 1e-30


def quantize(kv: Tensor) -> tuple[Tensor, Tensor]:
    """Returns [head, 2, position, dim] as int8, and float32 scales [head, 2, position + dim]."""
    values = kv.float()
    channels = values.abs().amax(2).clamp_(min=_TINY)
    values = values / channels[:, :, None]
    positions = values.abs().amax(3).div_(127).clamp_(min=_TINY)
    values = values.div_(positions[..., None]).round_()
    return values.to(torch.int8), torch.cat([positions, channels], 2)


def dequantize(values: Tensor, scales: Tensor) -> Tensor:
    count = values.shape[2]
    return (values * scales[:, :, :count, None]).mul_(scales[:, :, None, count:])
