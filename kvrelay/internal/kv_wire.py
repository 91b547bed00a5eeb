"""What the sender and the receiver of KV chunks must agree on."""

import xxhash

from kvrelay.v1 import prefill_pb2

# By torch's names.
KV_DTYPES = {
    "torch.float32": prefill_pb2.KV_DTYPE_FLOAT32,
    "torch.bfloat16": prefill_pb2.KV_DTYPE_BFLOAT16,
    "torch.float16": prefill_pb2.KV_DTYPE_FLOAT16,
}


def checksum(data: bytes, scales: bytes = b"") -> int:
    digest = xxhash.xxh3_64(data)
    digest.update(scales)
    return digest.intdigest()
