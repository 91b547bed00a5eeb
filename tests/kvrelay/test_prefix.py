import hashlib
import struct

from kvrelay.internal.scheduling.prefix_cache import CachedKeys
from kvrelay.internal.scheduling.prefix_keys import block_keys


def test_keys_are_as_the_proto_says():
    first = hashlib.sha256(hashlib.sha256(b"s").digest() + struct.pack("<32I", *range(32)))
    second = hashlib.sha256(first.digest()[:16] + struct.pack("<32I", *range(32, 64)))
    keys = [first.digest()[:16], second.digest()[:16]]
    assert block_keys(range(95), b"s") == block_keys(range(95), b"s", keys[:1]) == keys


def test_a_watcher_hears_only_what_differs_from_its_last_look():
    held = CachedKeys()
    held.add([b"a", b"b", b"b"])
    with held.watch() as changes:
        assert sorted(changes().added) == [b"a", b"b"]
        held.add([b"brief", b"c"])
        held.remove([b"brief", b"a", b"b"])
        news = changes()
        assert (news.added, news.removed) == ([b"c"], [b"a"])
        assert not changes().ListFields()
