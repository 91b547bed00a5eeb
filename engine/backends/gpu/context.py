"""What an op on the card is given beside its operands."""

from typing import NamedTuple

import torch
from torch import Tensor

from engine.backends.gpu.device import Device
from engine.backends.gpu.inputs import Inputs, Shape


class LaunchContext(NamedTuple):
    """Holds only what is equal for all batches of a shape, since a graph would keep it."""

    device: Device
    dtype: torch.dtype  # of the operands of products
    kv: Tensor
    inputs: Inputs
    shape: Shape
    table_columns: int

    def empty(self, *size: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(size, dtype=dtype, device=self.device.torch)
