"""Cuts a layer of the static cache into chunks for the wire: its KV, or its recurrent state."""

from collections.abc import Iterator

import torch
from torch import Tensor

from engine.kv.transfer import int8
from kvrelay.internal.net.kv_wire import KV_DTYPES, checksum
from kvrelay.internal.scheduling.prefix_keys import BLOCK_TOKENS
from kvrelay.v1.prefill_pb2 import PrefillResponse

# grpcio moves this size fastest, and copies it within a millisecond of holding the GIL.
_CHUNK_BYTES = 1 << 20


def layer_chunks(kv: Tensor, layer: int, first: int, *, as_int8: bool) -> Iterator[PrefillResponse]:
    """Yields the messages for `kv`, which is [head, 2, position, dim] from position `first` on."""
    # Whole pages, which the receiver copies in one go.
    step = max(1, _CHUNK_BYTES // (kv[:, :, :1].nbytes * BLOCK_TOKENS)) * BLOCK_TOKENS
    for start in range(0, kv.shape[2], step):
        box = kv[:, :, start : start + step]
        scales = b""
        if as_int8:
            box, multipliers = int8.quantize(box)
            scales = multipliers.numpy().tobytes()
        data = b"".join([run.data for head in box.view(torch.uint8).numpy() for run in head])
        # Filled in place, since each constructor would copy the data again.
        response = PrefillResponse()
        chunk = response.chunk
        chunk.layer = layer
        chunk.heads.end = len(box)
        chunk.positions.begin = first + start
        chunk.positions.end = first + start + box.shape[2]
        chunk.dtype = KV_DTYPES[str(box.dtype)]
        chunk.data = data
        chunk.scales = scales
        chunk.checksum = checksum(data, scales)
        yield response


def state_chunks(state: Tensor, layer: int, position: int) -> Iterator[PrefillResponse]:
    """Yields the messages for a recurrent layer's floats, which are its state at `position`."""
    floats = state.numpy()
    step = _CHUNK_BYTES // floats.itemsize
    for start in range(0, len(floats), step):
        data = floats[start : start + step].tobytes()
        response = PrefillResponse()
        chunk = response.state
        chunk.layer = layer
        chunk.position = position
        chunk.floats.begin = start
        chunk.floats.end = min(start + step, len(floats))
        chunk.data = data
        chunk.checksum = checksum(data)
        yield response
