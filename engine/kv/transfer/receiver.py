"""Checks KV and recurrent state from a prefill node, and writes them into either cache."""

import math
import warnings
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from engine.graph.cache_layout import ZERO_STATE
from engine.kv.paged import PagedKv
from engine.kv.static import StaticKv
from engine.kv.transfer import int8
from engine.weights.formats.precision import DTYPES
from kvrelay.internal.net.kv_wire import KV_DTYPES, checksum, payload_bytes
from kvrelay.v1.prefill_pb2 import KvChunk, StateChunk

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
        state_slot: int = ZERO_STATE,
    ) -> None:
        """`table` has the sequence's pages, or its one slot. Any state goes to `state_slot`.

        `group_begins` is as in the request. A sender that does not know that field starts every
        layer at `positions.start`. Then what comes before a group's begin is checked and dropped.
        """
        self._kv = kv
        self._table = table
        self._positions = positions
        self._asked_by_group = bool(group_begins)
        spec = kv.spec
        self._begins = {  # by layer, the first position that is kept
            layer: group_begins[index] if group_begins else positions.start
            for index, group in enumerate(spec.layout.groups)
            for layer in group.layers
        }
        shapes = {layer: spec.shape_of(layer) for layer in self._begins}
        self._token_width = sum(shape.width for shape in shapes.values())
        # By layer and head, the position up to which chunks have come.
        self._reached = {layer: np.full(s.heads, positions.start) for layer, s in shapes.items()}
        self._state_slot = state_slot
        self._state_reached = dict.fromkeys(spec.layout.state_parts, 0)  # floats that have come

    def write(self, chunk: KvChunk) -> int:
        """Stores a chunk, and returns its size. Nothing is written unless all of it is in order."""
        self._check_ranges(chunk)
        values = self._values(chunk)
        first = max(chunk.positions.begin, self._begins[chunk.layer])
        if first < chunk.positions.end:
            kept = values[:, :, first - chunk.positions.begin :]
            self._kv.write(self._table, chunk.layer, chunk.heads.begin, first, kept)
        self._reached[chunk.layer][chunk.heads.begin : chunk.heads.end] = chunk.positions.end
        return payload_bytes(chunk, values.shape[-1])

    def write_state(self, chunk: StateChunk) -> int:
        """Stores a piece of a recurrent layer's state, and returns its size."""
        part = self._kv.spec.layout.state_parts.get(chunk.layer)
        floats = chunk.floats
        if part is None or chunk.position != self._positions.stop:
            raise BadTransferError("a state is of a layer or a position that was not asked for")
        if not self._state_reached[chunk.layer] == floats.begin < floats.end <= len(part):
            raise BadTransferError("a state's pieces are out of order, or too many")
        data = chunk.data
        if len(data) != (floats.end - floats.begin) * torch.float32.itemsize:
            raise BadTransferError("a chunk's size does not match its ranges")
        if checksum(data) != chunk.checksum:
            raise BadTransferError("a chunk fails its checksum")
        assert self._kv.states is not None and self._state_slot != ZERO_STATE
        own = self._kv.states[self._state_slot, part.start : part.stop].numpy()
        own[floats.begin : floats.end] = np.frombuffer(data, "<f4")
        self._state_reached[chunk.layer] = floats.end
        return len(data)

    def tokens_in(self, chunk: KvChunk) -> float:
        """Measures a chunk that has been written, in tokens that have KV in every layer."""
        spec = self._kv.spec
        width = (chunk.heads.end - chunk.heads.begin) * spec.shape_of(chunk.layer).dim
        return width / self._token_width * (chunk.positions.end - chunk.positions.begin)

    def filled(self, layer: int) -> int:
        """Returns the position up to which every head of the layer has all that it needs."""
        if part := self._kv.spec.layout.state_parts.get(layer):
            return self._positions.stop if self._state_reached[layer] == len(part) else 0
        return max(int(self._reached[layer].min()), self._begins[layer])

    def commit(self) -> None:
        """Raises BadTransferError unless all the KV has come."""
        if any(self.filled(layer) != self._positions.stop for layer in range(self._kv.spec.layers)):
            raise BadTransferError("the commit came before all of the KV")

    def _check_ranges(self, chunk: KvChunk) -> None:
        spec = self._kv.spec
        heads = chunk.heads
        positions = chunk.positions
        if not heads.begin < heads.end <= len(self._reached.get(chunk.layer, ())):
            raise BadTransferError("a chunk names a layer or head that the model lacks")
        names_group = self._asked_by_group and chunk.HasField("group")
        if names_group and chunk.group != spec.layout.group_of(chunk.layer):
            raise BadTransferError("a chunk names another cache group than its layer's")
        reached = self._reached[chunk.layer][heads.begin : heads.end]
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
        dim = self._kv.spec.shape_of(chunk.layer).dim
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
