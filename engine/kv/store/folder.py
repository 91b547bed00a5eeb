"""A store's folder: where each file is, and how much they all take. It knows nothing of KV.

    FOLDER/v1/usage                        the totals, and the lock that writers take in turn
    FOLDER/v1/unfinished                   the one file that is being written
    FOLDER/v1/NAMESPACE/namespace.json     for people
    FOLDER/v1/NAMESPACE/ab/KEY-BLOCK-GROUP.kv

The folder is its own index. A file's modification time says when it was last used, and `usage` is
counted again whenever it is missing or wrong.
"""

import contextlib
import os
import re
import struct
from collections.abc import Iterator
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Self

import xxhash

from engine.kv.store.file_format import FORMAT_VERSION, Entry, Namespace
from kvrelay.internal.scheduling.stored_prefixes import short_key, snapshot_key

_FILE_NAME = re.compile(r"([0-9a-f]{32})-([0-9]+)-([0-9]+)\.kv")
_USAGE = struct.Struct("<QQQQ")


@dataclass
class Usage:
    """The totals of all namespaces. Times are in nanoseconds."""

    size: int = 0  # in bytes
    num_files: int = 0
    clock: int = 0  # the latest time of use. It never goes back, whatever the hosts' clocks do.
    changed_at: int = 0  # when a file last came or went, by that clock

    def pack(self) -> bytes:
        fields = _USAGE.pack(*astuple(self))
        return fields + xxhash.xxh3_64_digest(fields)

    @classmethod
    def read(cls, descriptor: int) -> Self | None:
        """Returns None if the file is new or damaged."""
        data = os.pread(descriptor, 2 * _USAGE.size, 0)
        fields = data[: _USAGE.size]
        if len(fields) < _USAGE.size or data != fields + xxhash.xxh3_64_digest(fields):
            return None
        return cls(*_USAGE.unpack(fields))


class Folder:
    def __init__(self, root: Path, namespace: Namespace) -> None:
        self.root = root
        self.files = root / f"v{FORMAT_VERSION}"
        self.usage_path = self.files / "usage"
        self.unfinished_path = self.files / "unfinished"
        self._namespace = namespace
        self._own = self.files / namespace.digest.hex()

    def path_of(self, entry: Entry) -> str:
        """Returns a string, since a Path takes longer to make than a file takes to find."""
        key = entry.key.hex()
        return f"{self._own}/{key[:2]}/{key}-{entry.block}-{entry.group}.kv"

    def is_own(self, path: str) -> bool:
        """Says whether a file is in this node's namespace."""
        return path.startswith(str(self._own))

    def announced_key(self, entry: Entry) -> int | None:
        """Returns what tells routers of a file of this namespace, if they are told of it."""
        if entry.group == self._namespace.state_group:
            return snapshot_key(entry.key)
        return None if entry.group else short_key(entry.key)

    def create(self) -> None:
        """Makes the folders down to the namespace's, for this user alone."""
        for folder in (self.root, self.files, self._own):
            folder.mkdir(0o700, parents=True, exist_ok=True)
        description = self._own / "namespace.json"
        if not description.exists() or not description.stat().st_size:  # as a full disk leaves it
            with open(description, "w", opener=open_private) as file:
                file.write(self._namespace.description)

    def read_usage(self) -> Usage | None:
        """Reads the totals without the lock. Returns None if they are missing or damaged."""
        try:
            with self.usage_path.open("rb") as file:
                return Usage.read(file.fileno())
        except OSError:
            return None

    def walk(self) -> Iterator[tuple[os.DirEntry[str], Entry]]:
        """Yields the files of every namespace. Others' files are never counted, or deleted."""
        for namespace in _list(str(self.files)):
            for shard in _list(namespace.path):
                for file in _list(shard.path):
                    if name := _FILE_NAME.fullmatch(file.name):
                        yield file, Entry(bytes.fromhex(name[1]), int(name[2]), int(name[3]))


def open_private(path: str | Path, flags: int) -> int:
    """An `opener` that makes files for this user alone."""
    return os.open(path, flags | os.O_NOFOLLOW, 0o600)


def _list(folder: str) -> Iterator[os.DirEntry[str]]:
    """Lists a folder. One that has gone, or is a file, is empty."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder) as listing:
        yield from listing
