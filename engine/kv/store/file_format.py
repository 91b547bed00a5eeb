"""The names and the bytes of stored KV. Every later release must read what this version writes.

A file holds one block of one cache group. It is a header and then a section for each layer. Every
number is little-endian.

    offset  bytes
         0      8   the magic, "kvrelKV\\0"
         8      4   the format version
        12      4   the size of the header, a multiple of 4096
        16     16   the namespace's digest
        32     16   the block's prefix key
        48      8   the position after the block's last token
        56      2   the cache group's index
        58      2   its kind: 0 is Full, 1 is Window and 2 is State
        60      4   the number of sections
        64     24   for each section: the model's layer, its size and its XXH3-64, 8 bytes each
                    zeros, up to the size of the header

A Full or Window section is [head, 2, position, row], as in either cache. A State section is a
recurrent layer's tensors after the block's last token, end to end, in float32. The State
group comes last, and has a file only for the blocks at which a snapshot was taken.
"""

import hashlib
import json
import struct
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import xxhash
from numpy.typing import NDArray

from engine.graph.cache_layout import Full, State, Window
from engine.kv.spec import CacheSpec
from engine.weights.formats.precision import Precision
from kvrelay.internal.scheduling.prefix_keys import BLOCK_TOKENS, KEY_VERSION
from kvrelay.v1.common_pb2 import Fingerprint

FORMAT_VERSION = 1
_MAGIC = b"kvrelKV\0"
_HEADER = struct.Struct("<8sII16s16sQHHI")
_SECTION = struct.Struct("<QQQ")
_HEADER_ALIGNMENT = 4096  # so that the sections can be mapped, or read past the page cache
_KIND_CODES = {Full: 0, Window: 1, State: 2}

Bytes = NDArray[np.uint8]


class Entry(NamedTuple):
    """One block of one cache group, which is one file."""

    key: bytes
    block: int  # its index in the prompt
    group: int


class _FileGroup(NamedTuple):
    """What each file of one cache group holds."""

    kind: int
    layers: tuple[int, ...]
    heads: int
    section_bytes: int


def precision_name(precision: Precision, wire_dtype: str) -> str:
    """Names the flags that round a node's KV before its cache does, such as "bfloat16/int4/auto".

    The kernels and their layout of the weights are left out, since they can change at a restart.
    """
    return f"{precision.dtype}/{precision.quantization or 'auto'}/{wire_dtype}"


@dataclass(frozen=True)
class Namespace:
    """All that decides a block's KV, but for its prefix key. Nothing hits across namespaces."""

    description: str  # JSON, which is also written beside the files
    digest: bytes
    state_group: int | None = None  # the index of the State group, if the model has one

    @classmethod
    def of(cls, fingerprint: Fingerprint, precision: str, spec: CacheSpec) -> Self:
        """A new setting must add its field only where it is used, or stored KV would be lost."""
        fields = {
            "format_version": FORMAT_VERSION,
            "key_version": KEY_VERSION,
            "block_tokens": BLOCK_TOKENS,
            "config": fingerprint.config,
            "tokenizer": fingerprint.tokenizer,
            "weights": fingerprint.weights,
            "precision": precision,
            "kv_dtype": str(spec.dtype).removeprefix("torch."),
            "groups": [group._asdict() for group in _file_groups(spec)],
        }
        description = json.dumps(fields, sort_keys=True)
        digest = hashlib.sha256(description.encode()).digest()[:16]
        return cls(description, digest, len(spec.layout.groups) if spec.state_bytes else None)


class FileFormat:
    """Lays out the files of one namespace in buffers. It does no I/O."""

    def __init__(self, namespace: Namespace, spec: CacheSpec) -> None:
        self.namespace = namespace
        self.layout = spec.layout
        self._groups = _file_groups(spec)

    def new_buffers(self) -> list[Bytes]:
        """Allocates room for one file of each group."""
        return [self.new_buffer(group) for group in range(len(self._groups))]

    def new_buffer(self, group: int) -> Bytes:
        """Allocates room for one of the group's files."""
        size = self._num_sections(group) * self._groups[group].section_bytes
        return np.empty(self._header_bytes(group) + size, np.uint8)

    def sections(self, group: int, file: Bytes) -> Bytes:
        """Returns a view of a file's KV, [layer, byte]."""
        return file[self._header_bytes(group) :].reshape(self._num_sections(group), -1)

    def seal(self, entry: Entry, file: Bytes) -> None:
        """Writes the header of a file whose sections are filled."""
        header = self._header(entry, file)
        file[: len(header)] = np.frombuffer(header, np.uint8)

    def is_valid(self, entry: Entry, file: Bytes) -> bool:
        """Checks every byte of a file. Its header must be the one that `seal` would write."""
        header = self._header(entry, file)
        return file[: len(header)].tobytes() == header

    def _header(self, entry: Entry, file: Bytes) -> bytes:
        group = self._groups[entry.group]
        size = self._header_bytes(entry.group)
        header = _HEADER.pack(
            _MAGIC,
            FORMAT_VERSION,
            size,
            self.namespace.digest,
            entry.key,
            (entry.block + 1) * BLOCK_TOKENS,
            entry.group,
            group.kind,
            len(group.layers),
        )
        for layer, section in zip(group.layers, self.sections(entry.group, file), strict=True):
            header += _SECTION.pack(layer, len(section), xxhash.xxh3_64_intdigest(section.data))
        return header.ljust(size, b"\0")

    def _num_sections(self, group: int) -> int:
        return len(self._groups[group].layers)

    def _header_bytes(self, group: int) -> int:
        used = _HEADER.size + self._num_sections(group) * _SECTION.size
        return -(-used // _HEADER_ALIGNMENT) * _HEADER_ALIGNMENT


def _file_groups(spec: CacheSpec) -> list[_FileGroup]:
    groups = []
    for group in spec.layout.groups:
        first = group.layers[0]
        size = BLOCK_TOKENS * spec.layer_token_bytes(first)
        heads = spec.shape_of(first).heads
        groups.append(_FileGroup(_KIND_CODES[type(group.kind)], group.layers, heads, size))
    if layers := tuple(spec.layout.state_parts):  # which a model makes all of one size
        groups.append(_FileGroup(_KIND_CODES[State], layers, 0, spec.state_bytes // len(layers)))
    return groups
