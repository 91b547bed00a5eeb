"""What the sender and the receiver of KV chunks must agree on."""

import xxhash

from kvrelay.v1 import prefill_pb2

# By torch's names.
KV_DTYPES = {
    "torch.float32": prefill_pb2.KV_DTYPE_FLOAT32,
    "torch.bfloat16": prefill_pb2.KV_DTYPE_BFLOAT16,
    "torch.float16": prefill_pb2.KV_DTYPE_FLOAT16,
    "torch.int8": prefill_pb2.KV_DTYPE_INT8,
}
_ITEM_BYTES = {prefill_pb2.KV_DTYPE_FLOAT32: 4, prefill_pb2.KV_DTYPE_INT8: 1}  # the rest have 2


def checksum(data: bytes, scales: bytes = b"") -> int:
    digest = xxhash.xxh3_64(data)
    digest.update(scales)
    return digest.intdigest()


def payload_bytes(chunk: prefill_pb2.KvChunk, head_dim: int) -> int:
    """The size of its data and scales, from its ranges, since reading the data would copy it."""
    runs = 2 * (chunk.heads.end - chunk.heads.begin)
    positions = chunk.positions.end - chunk.positions.begin
    scales = positions + head_dim if chunk.dtype == prefill_pb2.KV_DTYPE_INT8 else 0
    return runs * (positions * head_dim * _ITEM_BYTES.get(chunk.dtype, 2) + 4 * scales)
