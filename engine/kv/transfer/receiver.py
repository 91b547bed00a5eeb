"""Checks KV chunks from a prefill node, and writes them into either cache."""

import math
import warnings
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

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
    def __init__(
        self,
        kv: PagedKv | StaticKv,
        table: Sequence[int],
        positions: range,
        group_begins: Sequence[int] = (),
    ) -> None:
        """`table` has the sequence's pages, or its one slot.

        `group_begins` is as in the request. A sender that does not know that field starts every
        layer at `positions.start`. Then what comes before a group's begin is checked and dropped.
        """
        self._kv = kv
        self._table = table
        self._positions = positions
        self._asked_by_group = bool(group_begins)
        spec = kv.spec
        self._begins = [  # [layer], the first position that is kept
            group_begins[spec.layout.group_of(layer)] if group_begins else positions.start
            for layer in range(spec.layers)
        ]
        # [layer, head], the position up to which chunks have come.
        self._reached = np.full((spec.layers, spec.heads), positions.start)

    def write(self, chunk: KvChunk) -> int:
        """Stores a chunk, and returns its size. Nothing is written unless all of it is in order."""
        self._check_ranges(chunk)
        values = self._values(chunk)
        first = max(chunk.positions.begin, self._begins[chunk.layer])
        if first < chunk.positions.end:
            kept = values[:, :, first - chunk.positions.begin :]
            self._kv.write(self._table, chunk.layer, chunk.heads.begin, first, kept)
        self._reached[chunk.layer, chunk.heads.begin : chunk.heads.end] = chunk.positions.end
        return payload_bytes(chunk, self._kv.spec.dim)

    def filled(self, layer: int) -> int:
        """Returns the position up to which every head of the layer has all that it needs."""
        return max(int(self._reached[layer].min()), self._begins[layer])

    def commit(self) -> None:
        """Raises BadTransferError unless all the KV has come."""
        if any(self.filled(layer) != self._positions.stop for layer in range(len(self._begins))):
            raise BadTransferError("the commit came before all of the KV")

    def _check_ranges(self, chunk: KvChunk) -> None:
        spec = self._kv.spec
        heads = chunk.heads
        positions = chunk.positions
        if chunk.layer >= spec.layers or not heads.begin < heads.end <= spec.heads:
            raise BadTransferError("a chunk names a layer or head that the model lacks")
        names_group = self._asked_by_group and chunk.HasField("group")
        if names_group and chunk.group != spec.layout.group_of(chunk.layer):
            raise BadTransferError("a chunk names another cache group than its layer's")
        reached = self._reached[chunk.layer, heads.begin : heads.end]
        in_order = reached == positions.begin
        if positions.begin == self._begins[chunk.layer]:
            in_order |= reached == self._positions.start  # it skips what was not asked for
        if not in_order.all() or not positions.begin < positions.end <= self._positions.stop:
            raise BadTransferError("a chunk's positions are out of order, or were not asked for")

    def _values(self, chunk: KvChunk) -> Tensor:
        """Checks the payload, and returns it as [head, 2, position, dim]."""
        dtype = _TORCH_DTYPES.get(chunk.dtype)
        if dtype is None:
            raise BadTransferError(f"a chunk has the unknown dtype {chunk.dtype}")
        dim = self._kv.spec.dim
        heads = chunk.heads.end - chunk.heads.begin
        box = (heads, 2, chunk.positions.end - chunk.positions.begin, dim)
        data = chunk.data  # each read is a copy
        scales = chunk.scales
        size = payload_bytes(chunk, dim)
        if len(data) != math.prod(box) * dtype.itemsize or len(data) + len(scales) != size:
            raise BadTransferError("a chunk's size does not match its ranges")
        if checksum(data, scales) != chunk.checksum:
            raise BadTransferError("a chunk fails its checksum")

        values = torch.frombuffer(data, dtype=dtype).view(box)
        if not scales:
            return values
        multipliers = torch.frombuffer(scales, dtype=torch.float32).view(heads, 2, -1)
        return int8.dequantize(values, multipliers)
