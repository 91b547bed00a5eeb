"""Cuts a layer of the static cache into chunks for the wire."""

from collections.abc import Iterator

import torch

from engine.kv.static import StaticKv
from kvrelay.internal.kv_wire import KV_DTYPES, checksum
from kvrelay.v1.prefill_pb2 import KvChunk, Range

# grpcio moves this size fastest, and copies it within a millisecond of holding the GIL.
_CHUNK_BYTES = 1 << 20


def layer_chunks(kv: StaticKv, slot: int, layer: int, positions: range) -> Iterator[KvChunk]:
    step = max(1, _CHUNK_BYTES // kv.read(slot, layer, range(1)).nbytes)
    for start in positions[::step]:
        part = range(start, min(start + step, positions.stop))
        box = kv.read(slot, layer, part)
        data = box.contiguous().view(torch.uint8).numpy().tobytes()
        yield KvChunk(
            layer=layer,
            heads=Range(begin=0, end=len(box)),
            positions=Range(begin=part.start, end=part.stop),
            dtype=KV_DTYPES[str(box.dtype)],
            data=data,
            checksum=checksum(data),
        )
