"""Keeps what is slow to work out in files, which the nodes of a host map and so share.

A file is its content, then a trailer: the magic `kvrelay\\0`, the format version (u32), the entry's
key (16 bytes) and the content's XXH3-64. A file that does not check out is built again, so the
folder never needs migrating, and deleting it is always safe.

A file is read-only, and its modification time never changes. So a node can tell from that time
alone that its mapping was written to. The access time says when a file was last used.
"""

import contextlib
import fcntl
import logging
import mmap
import os
import shutil
import struct
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import xxhash

log = logging.getLogger(__name__)

# It also covers the layouts in packing.py and the rounding in formats/. It is part of a file's
# name, so a release of version 1, which sets modification times, never touches these files.
FORMAT_VERSION = 4
_TRAILER = struct.Struct("<8sI16sQ")
_MAGIC = b"kvrelay\0"
_SUFFIX = ".kvrelay"
_UNFINISHED = ".kvrelay-unfinished"


def default_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "kvrelay").expanduser()


class _Mapping(mmap.mmap):
    """A mapped file, which stays open so that it can be looked at under any name, or none."""

    path: Path
    descriptor: int
    stamp: tuple[int, int]

    def has_changed(self) -> bool:
        try:
            return _stamp(self.descriptor) != self.stamp
        except OSError:  # on NFS, once another host has deleted it. Its pages are then lost too.
            return True


_mappings: "weakref.WeakKeyDictionary[_Mapping, None]" = weakref.WeakKeyDictionary()


def changed_files() -> list[Path]:
    """Returns the files that were written to since this process mapped them. For any thread."""
    in_use = [each for reference in _mappings.keyrefs() if (each := reference()) is not None]
    return [each.path for each in in_use if each.has_changed()]


class DiskCache:
    def __init__(self, folder: Path, max_bytes: int) -> None:
        self._folder = folder
        self._max_bytes = max_bytes

    def get(
        self, description: str, size: int, build: Callable[[], Iterable[memoryview]]
    ) -> memoryview | None:
        """Maps the entry that `description` names, and first writes it if it is missing or bad.

        `build` yields its `size` bytes. Returns None if they cannot be cached.
        """
        key = xxhash.xxh3_128_digest(f"{FORMAT_VERSION} {description}".encode())
        path = self._folder / f"{key.hex()}{_SUFFIX}"
        try:
            content = _map(path, key, size)
            if content:
                return content
            with self._lock():
                # Another node may have built it while we waited.
                content = _map(path, key, size)
                if not content:
                    self._make_room(path, size + _TRAILER.size)
                    _write(path, key, build())
                    content = _map(path, key, size)
                return content
        except OSError as error:
            log.warning("Not caching in %s: %s", self._folder, error.strerror or error)
            return None

    @contextlib.contextmanager
    def _lock(self) -> Iterator[None]:
        self._folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(self._folder, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
        finally:
            os.close(descriptor)

    def _make_room(self, path: Path, size: int) -> None:
        """Deletes the least recently used entries, until `size` more bytes fit.

        It deletes only files of ours. A node that has one mapped keeps its copy.
        """
        if size > self._max_bytes:
            raise OSError(f"{size:,} bytes are more than --cache-max-bytes")
        for stale in (path, *self._folder.glob(f"*{_UNFINISHED}")):
            stale.unlink(missing_ok=True)
        entries = sorted(self._folder.glob(f"*{_SUFFIX}"), key=lambda p: p.stat().st_atime_ns)
        excess = sum(entry.stat().st_size for entry in entries) + size - self._max_bytes
        for entry in entries:
            if excess > 0:
                excess -= entry.stat().st_size
                entry.unlink()
        if size > shutil.disk_usage(self._folder).free:
            raise OSError(f"the disk has no room for {size:,} bytes")


def _map(path: Path, key: bytes, size: int) -> memoryview | None:
    """Maps an entry and marks it as used. Returns None if it is absent or does not check out."""
    if not path.is_file() or path.stat().st_size != size + _TRAILER.size:
        return None
    mapping = _open_mapping(path)
    with contextlib.suppress(OSError):  # not every kernel has huge pages
        mapping.madvise(mmap.MADV_HUGEPAGE)
    content = memoryview(mapping)[:size]
    checksum = xxhash.xxh3_64_intdigest(content)
    if mapping[size:] != _TRAILER.pack(_MAGIC, FORMAT_VERSION, key, checksum):
        return None
    with contextlib.suppress(OSError):  # a read-only cache still serves
        os.utime(mapping.descriptor, ns=(time.time_ns(), os.fstat(mapping.descriptor).st_mtime_ns))
    _mappings[mapping] = None
    return content


def _open_mapping(path: Path) -> _Mapping:
    with path.open("rb") as file:
        mapping = _Mapping(file.fileno(), 0, prot=mmap.PROT_READ)
        mapping.descriptor = os.dup(file.fileno())
    weakref.finalize(mapping, os.close, mapping.descriptor).atexit = False
    mapping.path = path
    mapping.stamp = _stamp(mapping.descriptor)  # before the checksum, so that no write goes unseen
    return mapping


def _stamp(descriptor: int) -> tuple[int, int]:
    status = os.fstat(descriptor)
    return status.st_size, status.st_mtime_ns


def _write(path: Path, key: bytes, pieces: Iterable[memoryview]) -> None:
    # Plain writes, because a full disk kills a process that writes through a mapping.
    unfinished = path.with_suffix(_UNFINISHED)
    checksum = xxhash.xxh3_64()
    try:
        with unfinished.open("wb") as file:
            for piece in pieces:
                file.write(piece)
                checksum.update(piece)
            file.write(_TRAILER.pack(_MAGIC, FORMAT_VERSION, key, checksum.intdigest()))
        unfinished.chmod(unfinished.stat().st_mode & ~0o222)
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)
