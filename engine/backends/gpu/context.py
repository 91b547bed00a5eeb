"""What an op on the card is given beside its operands."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from engine.backends.gpu.device import Device
from engine.backends.gpu.inputs import Inputs, Shape
from engine.graph.cache_layout import KvShape
from engine.kv.spec import layer_view


class LaunchContext(NamedTuple):
    """Holds only what is equal for all batches of a shape, since a graph would keep it."""

    device: Device
    dtype: torch.dtype  # of the operands of products
    kv: Tensor
    inputs: Inputs
    shape: Shape
    table_columns: int
    kv_shapes: Mapping[int, KvShape]  # as in CacheLayout

    def pages(self, layer: int) -> Tensor:
        """Returns the view [page, head, 2, position, dim] that the layer's tables index."""
        return layer_view(self.kv, layer, self.kv_shapes.get(layer))

    def empty(self, *size: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(size, dtype=dtype, device=self.device.torch)
