"""Names for the prefixes of a prompt, by which nodes cache KV and routers find it."""

import sys
from array import array
from bisect import bisect_left
from collections.abc import Container, Sequence
from hashlib import sha256

from kvrelay.internal.scheduling.pictures import Pictures

# What a key covers, a page of the paged cache, and the run that kernels take to be contiguous.
BLOCK_TOKENS = 32

Keys = Sequence[bytes]

# Stored KV is named by these keys, and routers and nodes of every release compare them. So whatever
# else comes to decide a block's KV must join the salt, or the hash of the block where it begins,
# and leave the keys of plain text as they are. Any other change needs a new version.
KEY_VERSION = 1
_KEY_BYTES = 16


def prefix_salt(cache_salt: bytes, adapter: str) -> bytes:
    """Joins the digest of a request's LoRA adapter to its salt, so no other gets its KV."""
    return b"lora " + adapter.encode() + cache_salt if adapter else cache_salt


def block_keys(
    tokens: Sequence[int], salt: bytes, known: Keys = (), pictures: Pictures = ()
) -> list[bytes]:
    """Returns a key for each whole block, which depends on the salt and every token up to its end.

    It also depends on each picture that has begun by then, since all pictures have the same tokens.
    `known` are the leading keys, if they have been computed before.
    """
    digests: dict[int, bytes] = {}  # by block
    for picture in pictures:
        begin = picture.positions.begin
        block = begin // BLOCK_TOKENS
        digests[block] = digests.get(block, b"") + _little_endian([begin]) + picture.digest
    keys = list(known)
    key = keys[-1] if keys else sha256(salt).digest()
    data = _little_endian(tokens[len(keys) * BLOCK_TOKENS :])
    size = 4 * BLOCK_TOKENS
    for end in range(size, len(data) + 1, size):
        block_bytes = data[end - size : end] + digests.get(len(keys), b"")
        key = sha256(key + block_bytes).digest()[:_KEY_BYTES]
        keys.append(key)
    return keys


def held_blocks(keys: Keys, held: Container[bytes]) -> int:
    """Counts the leading keys that are held. A cache that holds a key holds those before it."""
    if not keys or keys[0] not in held:
        return 0
    return bisect_left(keys, True, 1, key=lambda key: key not in held)


def _little_endian(tokens: Sequence[int]) -> bytes:
    ids = array("I", tokens)
    if sys.byteorder == "big":
        ids.byteswap()
    return ids.tobytes()
