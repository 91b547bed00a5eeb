import hashlib
import struct

from hypothesis import given
from hypothesis import strategies as st

from kvrelay.internal.scheduling.prefix_cache import CachedKeys
from kvrelay.internal.scheduling.prefix_keys import block_keys
from kvrelay.internal.scheduling.windows import Windows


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


@given(st.integers(1, 130), st.integers(0, 9), st.sets(st.integers(0, 8)), st.booleans())
def test_the_usable_prefix_is_the_longest_whose_window_is_cached(size, held, windows, hybrid):
    def resumes_after(blocks):
        seen = range(max(32 * blocks - max(size - 1, 1), 0), 32 * blocks)
        return {at // 32 for at in seen} <= windows and (blocks <= held or not hybrid)

    keys = block_keys(range(9 * 32), b"")
    cached_windows = {keys[index] for index in windows}
    usable = Windows(size, 0.5 if hybrid else 1).usable_blocks(keys, keys[:held], cached_windows)
    assert usable == max(filter(resumes_after, range(10)))
