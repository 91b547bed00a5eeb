"""Keeps the C heap from giving back the buffers of KV chunks between one chunk and the next."""

import ctypes

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
# The most to which glibc would raise them by itself.
_TRIM_BYTES, _MMAP_BYTES = 64 << 20, 32 << 20


def retain_freed_buffers() -> None:
    """Has glibc reuse freed memory. Other C libraries are left as they are.

    A chunk passes through several buffers of its own size. By default glibc returns them to the
    system, and a link that relays KV takes more page faults for them than for the KV itself.
    """
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, _MMAP_BYTES)
        mallopt(_M_TRIM_THRESHOLD, _TRIM_BYTES)
