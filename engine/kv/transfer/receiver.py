"""Checks KV chunks from a prefill node, and writes them into either cache."""

import math
import warnings
from collections.abc import Sequence

import numpy as np
import torch

from engine.kv.paged import PagedKv
from engine.kv.static import StaticKv
from engine.kv.transfer import int8
from engine.weights.formats.precision import DTYPES
from kvrelay.internal.net.kv_wire import KV_DTYPES, checksum, payload_bytes
from kvrelay.v1.prefill_pb2 import KvChunk

_TORCH_DTYPES = {KV_DTYPES[str(dtype)]: dtype for dtype in (*DTYPES.values(), torch.int8)}

# Chunks are only read, and a writable copy of each would slow the transfer.
warnings.filterwarnings("ignore", "The given buffer is not writable", module=__name__)


class BadTransferError(Exception):
    """The prefill node sent something other than the KV that was asked for."""


class Receiver:
    def __init__(self, kv: PagedKv | StaticKv, table: Sequence[int], positions: range) -> None:
        """`table` has the sequence's pages, or its one slot."""
        self._kv = kv
        self._table = table
        self._end = positions.stop
        # The next position that each head of each layer needs.
        self._filled = np.full((kv.shape.layers, kv.shape.heads), positions.start)

    def write(self, chunk: KvChunk) -> int:
        """Returns the chunk's size. Nothing is written unless all of it is in order."""
        shape, heads, positions = self._kv.shape, chunk.heads, chunk.positions
        data, scales = chunk.data, chunk.scales  # each read is a copy
        if chunk.layer >= shape.layers or not heads.begin < heads.end <= shape.heads:
            raise BadTransferError("a chunk names a layer or head that the model lacks")
        filled = self._filled[chunk.layer, heads.begin : heads.end]
        if (filled != positions.begin).any() or not positions.begin < positions.end <= self._end:
            raise BadTransferError("a chunk's positions are out of order, or were not asked for")
        dtype = _TORCH_DTYPES.get(chunk.dtype)
        if dtype is None:
            raise BadTransferError(f"a chunk has the unknown dtype {chunk.dtype}")
        box = (len(filled), 2, positions.end - positions.begin, shape.dim)
        size = payload_bytes(chunk, shape.dim)
        if len(data) != math.prod(box) * dtype.itemsize or len(data) + len(scales) != size:
            raise BadTransferError("a chunk's size does not match its ranges")
        if checksum(data, scales) != chunk.checksum:
            raise BadTransferError("a chunk fails its checksum")

        values = torch.frombuffer(data, dtype=dtype).view(box)
        if scales:
            multipliers = torch.frombuffer(scales, dtype=torch.float32).view(*box[:2], -1)
            values = int8.dequantize(values, multipliers)
        self._kv.write(self._table, chunk.layer, heads.begin, positions.begin, values)
        filled[:] = positions.end
        return size

    def filled(self, layer: int) -> int:
        """The position up to which every head of the layer has come."""
        return int(self._filled[layer].min())

    def commit(self) -> None:
        if (self._filled != self._end).any():
            raise BadTransferError("the commit came before all of the KV")
