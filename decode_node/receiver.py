"""Checks KV chunks from a prefill node, and writes them into a sequence's pages."""

import numpy as np
import torch

from engine.kv.paged import PagedKv
from engine.weights.precision import DTYPES
from kvrelay.internal.kv_wire import KV_DTYPES, checksum
from kvrelay.v1.prefill_pb2 import KvChunk

_TORCH_DTYPES = {KV_DTYPES[str(dtype)]: dtype for dtype in DTYPES.values()}


class BadTransferError(Exception):
    """The prefill node sent something other than the KV that was asked for."""


class Receiver:
    def __init__(self, kv: PagedKv, blocks: list[int], positions: range) -> None:
        self._kv = kv
        self._blocks = blocks
        self._end = positions.stop
        # The next position that each head of each layer needs.
        self._filled = np.full((kv.shape.layers, kv.shape.heads), positions.start)

    def write(self, chunk: KvChunk) -> int:
        """Returns the chunk's size. Nothing is written unless all of it is in order."""
        shape, heads, positions, data = self._kv.shape, chunk.heads, chunk.positions, chunk.data
        if chunk.layer >= shape.layers or not heads.begin < heads.end <= shape.heads:
            raise BadTransferError("a chunk names a layer or head that the model lacks")
        filled = self._filled[chunk.layer, heads.begin : heads.end]
        if (filled != positions.begin).any() or not positions.begin < positions.end <= self._end:
            raise BadTransferError("a chunk's positions are out of order, or were not asked for")
        dtype = _TORCH_DTYPES.get(chunk.dtype)
        if dtype is None:
            raise BadTransferError(f"a chunk has the unknown dtype {chunk.dtype}")
        box = (len(filled), 2, positions.end - positions.begin, shape.dim)
        if len(data) != np.prod(box) * dtype.itemsize:
            raise BadTransferError("a chunk's size does not match its ranges")
        if checksum(data, chunk.scales) != chunk.checksum:
            raise BadTransferError("a chunk fails its checksum")

        values = torch.frombuffer(bytearray(data), dtype=dtype).view(box)
        self._kv.write(self._blocks, chunk.layer, heads.begin, positions.begin, values)
        filled[:] = positions.end
        return len(data)

    def commit(self) -> None:
        if (self._filled != self._end).any():
            raise BadTransferError("the commit came before all of the KV")
