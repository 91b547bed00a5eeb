"""Starts the native compute threads."""

import mmap
import os
from collections.abc import Sequence

import numpy as np

from engine.backends.cpu import _native

_MAX_CPUS = 8192  # Linux's own limit


def start_pool(
    cpus: Sequence[int], borrowable: Sequence[int] = (), marks: str | None = None, pin: bool = True
) -> _native.Pool:
    """Starts a pool that computes on `cpus`, and on `borrowable` while their owners idle.

    `marks` is a file that the nodes of a host share, in which each marks the CPUs that it is using.
    """
    size = _MAX_CPUS * _native.MARK_BYTES
    if marks is None:
        memory = mmap.mmap(-1, size)
    else:
        descriptor = os.open(marks, os.O_RDWR)
        try:
            os.ftruncate(descriptor, size)
            memory = mmap.mmap(descriptor, size)
        finally:
            os.close(descriptor)
    return _native.Pool(cpus, borrowable, np.frombuffer(memory, np.uint8), pin)
