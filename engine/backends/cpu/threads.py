"""Starts the native compute threads."""

import logging
import mmap
import os
from collections.abc import Sequence

import numpy as np

from engine.backends.cpu import _native
from kvrelay.internal.errors import SetupError, is_disk_full

log = logging.getLogger(__name__)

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
    shared = _map_shared(marks, size) if marks else None
    memory = shared or mmap.mmap(-1, size)
    return _native.Pool(cpus, borrowable, np.frombuffer(memory, np.uint8), pin)


def _map_shared(path: str, size: int) -> mmap.mmap | None:
    """Maps the file of marks. Returns None if its disk is full."""
    descriptor = os.open(path, os.O_RDWR)
    try:
        _check_version(descriptor, path)
        os.posix_fallocate(descriptor, 0, size)  # or a mark would be SIGBUS once the disk is full
        return mmap.mmap(descriptor, size)
    except OSError as error:
        if not is_disk_full(error):
            raise
        log.warning("There is no room for %s, so nodes may compete for cores", path)
        return None
    finally:
        os.close(descriptor)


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
