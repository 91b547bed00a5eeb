"""Starts the native compute threads."""

import mmap
import os
from collections.abc import Sequence

import numpy as np

from engine.backends.cpu import _native
from kvrelay.internal.errors import SetupError

_MAX_CPUS = 8192  # Linux's own limit
# Of the marks' layout and meaning, in csrc/core_marks.h. It is stored in the padding of the first
# mark, where a file of release 0.1.0, which has version 1 too, holds 0.
MARKS_VERSION = 1
_VERSION_OFFSET = 8
_VERSION_BYTES = 4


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
            _check_version(descriptor, marks)
            os.ftruncate(descriptor, size)
            memory = mmap.mmap(descriptor, size)
        finally:
            os.close(descriptor)
    return _native.Pool(cpus, borrowable, np.frombuffer(memory, np.uint8), pin)


def _check_version(descriptor: int, path: str) -> None:
    """Writes the version into a file that has none, and refuses a file of another."""
    found = int.from_bytes(os.pread(descriptor, _VERSION_BYTES, _VERSION_OFFSET), "little")
    if not found:
        os.pwrite(descriptor, MARKS_VERSION.to_bytes(_VERSION_BYTES, "little"), _VERSION_OFFSET)
    elif found != MARKS_VERSION:
        raise SetupError(
            f"{path} holds core marks of format version {found}, and this kvrelay reads version "
            f"{MARKS_VERSION}. Stop the nodes of the other release, and delete the file."
        )
