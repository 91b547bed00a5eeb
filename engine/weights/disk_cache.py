"""Keeps what is slow to work out in files, which the nodes of a host map and so share.

A file is its content, then a trailer: the magic `kvrelay\\0`, the format version (u32), the entry's
key (16 bytes) and the content's XXH3-64. A file that does not check out is built again, so the
folder never needs migrating, and deleting it is always safe.

A file is read-only, and its modification time never changes. So a node can tell from that time
alone that its mapping was written to. The access time says when a file was last used, and a shared
lock that a node has it mapped.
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

from kvrelay.internal.units import format_size

log = logging.getLogger(__name__)

# It also covers the layouts in packing.py and the rounding in formats/. It is part of a file's
# name, so a release of version 1, which sets modification times, never touches these files.
FORMAT_VERSION = 4
_TRAILER = struct.Struct("<8sI16sQ")
_MAGIC = b"kvrelay\0"
_SUFFIX = ".kvrelay"
_UNFINISHED = ".kvrelay-unfinished"
# A disk is short of room if it has less free than this share of it, and less than these bytes.
_SPARE_SHARE = 0.1
_MOST_SPARE_BYTES = 10 << 30
_SMALL_BYTES = 1 << 20  # such an entry is a digest or a timing, and not worth another's place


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
                    for stale in (path, *self._folder.glob(f"*{_UNFINISHED}")):
                        stale.unlink(missing_ok=True)
                    self._make_room_under_cap(size + _TRAILER.size)
                    self._make_room_on_disk(size + _TRAILER.size)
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

    def _make_room_under_cap(self, size: int) -> None:
        """Deletes entries until `size` more bytes are within the cap.

        Those in use go last. A node that has one mapped keeps its copy.
        """
        if size > self._max_bytes:
            raise OSError(f"{size:,} bytes are more than --cache-max-bytes")
        entries = sorted(self._oldest_first(), key=_is_in_use)
        excess = _total_bytes(entries) + size - self._max_bytes
        self._delete(entries, excess, "to stay within --cache-max-bytes")

    def _make_room_on_disk(self, size: int) -> None:
        """Deletes entries that are not in use, until `size` more bytes leave the disk spare room.

        Raises OSError, and deletes nothing, if the disk would be all but full even without them.
        """
        if size < _SMALL_BYTES:
            return
        disk = shutil.disk_usage(self._folder)
        spare = min(int(disk.total * _SPARE_SHARE), _MOST_SPARE_BYTES)
        unused = [entry for entry in self._oldest_first() if not _is_in_use(entry)]
        if disk.free + _total_bytes(unused) - size < spare // 10:
            raise OSError(f"{format_size(size)} would fill the disk")
        large = [entry for entry in unused if entry.stat().st_size >= _SMALL_BYTES]
        self._delete(large, size + spare - disk.free, "since the disk is short of room")

    def _oldest_first(self) -> list[Path]:
        """Returns the entries, least recently used first. The folder may have other files too."""
        return sorted(self._folder.glob(f"*{_SUFFIX}"), key=lambda entry: entry.stat().st_atime_ns)

    def _delete(self, entries: list[Path], wanted_bytes: int, reason: str) -> None:
        """Deletes the first entries, until they add up to `wanted_bytes`."""
        deleted_bytes = 0
        for entry in entries:
            if deleted_bytes >= wanted_bytes:
                break
            deleted_bytes += entry.stat().st_size
            entry.unlink()
        if deleted_bytes:
            amount = format_size(deleted_bytes)
            log.info("Deleted the least recently used %s in %s, %s", amount, self._folder, reason)


def _total_bytes(entries: list[Path]) -> int:
    return sum(entry.stat().st_size for entry in entries)


def _is_in_use(path: Path) -> bool:
    """Whether any process has the entry mapped."""
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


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
    with contextlib.suppress(OSError):  # not every file system has locks
        fcntl.flock(mapping.descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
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
