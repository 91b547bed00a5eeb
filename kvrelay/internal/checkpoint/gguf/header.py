"""Reads the header of a GGUF file, or the headers of a split one.

A file is the magic, a version, two counts, the metadata, a list of tensors, and then their data.
The `gguf` package's reader is not used: it maps a whole local file, takes seconds over a large
vocabulary, and trusts the header's sizes.
"""

import math
import os
import re
import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO, Any, NamedTuple, NoReturn

from gguf.constants import GGML_QUANT_SIZES, GGMLQuantizationType

from kvrelay.internal.errors import SetupError

_MAGIC = b"GGUF"
_VERSIONS = (2, 3)
_MAX_HEADER_BYTES = 100_000_000  # the largest vocabularies take a sixth of this
_MAX_DIMENSIONS = 4
# The types of metadata: struct's letter for each kind of number, and the two others.
_NUMBERS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}
_STRING = 8
_ARRAY = 9
# llama.cpp saves these settings of RoPE as tensors. They are read with the header.
_ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")
PART_NAME = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5})\.gguf")


class TensorInfo(NamedTuple):
    type: str  # such as F16 or Q4_K
    shape: list[int]  # in torch's order, which is the reverse of the file's
    part: int  # which of a split model's files has it
    start: int  # in that file
    size: int  # in bytes


@dataclass(frozen=True)
class Header:
    name: str  # for messages
    metadata: dict[str, Any]
    tensors: dict[str, TensorInfo]

    def get(self, key: str, kind: type | tuple[type, ...], default: Any = None) -> Any:
        """Returns a value of the metadata, and refuses one of another kind."""
        value = self.metadata.get(key, default)
        if value is not None and not isinstance(value, kind):
            self.refuse(f"its {key} has the wrong type")
        return value

    def items(self, key: str, kind: type | tuple[type, ...]) -> list[Any]:
        """Returns an array of the metadata, which is empty if it is absent."""
        values: list[Any] = self.get(key, list, [])
        if values and not isinstance(values[0], kind):
            self.refuse(f"its {key} has the wrong type")
        return values

    def refuse(self, reason: str) -> NoReturn:
        raise _damaged(self.name, reason)


def part_names(name: str) -> list[str]:
    """Returns the names of all of a model's files, given that of any one."""
    match = PART_NAME.fullmatch(name)
    if not match or not int(match["count"]):
        return [name]
    numbers = range(1, int(match["count"]) + 1)
    return [f"{match['stem']}-{number:05}-of-{match['count']}.gguf" for number in numbers]


def read_headers(names: list[str], open_file: Callable[[str], IO[bytes]]) -> Header:
    """Reads the headers of a model's files as one. The first file has the metadata."""
    headers = []
    for part, name in enumerate(names):
        with open_file(name) as file:
            headers.append(_Reader(file, name).header(part))
    count = headers[0].get("split.count", int) or 1
    if count != len(names):
        raise SetupError(
            f"{names[0]} is one of {count} files of a split model. They must be in one folder, "
            f"with names such as MODEL-00001-of-{count:05}.gguf."
        )
    tensors = {name: tensor for each in headers for name, tensor in each.tensors.items()}
    return Header(names[0], headers[0].metadata, tensors)


class _Reader:
    """Checks every length against what is left of the file, before it reads or allocates."""

    def __init__(self, file: IO[bytes], name: str) -> None:
        self._file = file
        self._name = name
        self._file_size = file.seek(0, os.SEEK_END)
        self._left = min(self._file_size, _MAX_HEADER_BYTES)
        file.seek(0)

    def header(self, part: int) -> Header:
        self._check_version()
        tensor_count, key_count = self._numbers("Q", 2)
        self._require(tensor_count + key_count)
        metadata = {self._string(): self._value(self._number("I")) for _ in range(key_count)}
        header = Header(self._name, metadata, {})
        listed = [(self._string(), self._tensor(part)) for _ in range(tensor_count)]
        alignment = header.get("general.alignment", int, 32)
        if alignment < 1:
            header.refuse("its general.alignment is not positive")
        data_start = -(-self._file.tell() // alignment) * alignment
        for name, tensor in listed:
            header.tensors[name] = tensor._replace(start=data_start + tensor.start)
        for name in header.tensors.keys() & _ROPE_TENSORS:
            metadata[name] = self._floats(name, header.tensors.pop(name))
        return header

    def _check_version(self) -> None:
        if self._file_size < len(_MAGIC) or self._bytes(len(_MAGIC)) != _MAGIC:
            raise SetupError(
                f"{self._name} is not a GGUF file. Give one, or the folder that holds config.json."
            )
        version = self._number("I")
        if version not in _VERSIONS:
            kind = f"of version {version}" if version & 0xFFFF else "big-endian"
            raise SetupError(
                f"{self._name} is {kind}. Only little-endian GGUF files of version 2 or 3 are "
                "supported."
            )

    def _tensor(self, part: int) -> TensorInfo:
        dimensions = self._number("I")
        if not 1 <= dimensions <= _MAX_DIMENSIONS:
            raise _damaged(self._name, f"a tensor has {dimensions} dimensions")
        shape = self._numbers("Q", dimensions)[::-1]
        number = self._number("I")
        if number not in GGML_QUANT_SIZES:
            raise SetupError(
                f"{self._name} has tensors of type {number}, which is not supported. It may be for "
                "a fork of llama.cpp. Use another quantisation, such as Q4_K_M."
            )
        kind = GGMLQuantizationType(number)
        block_weights, block_bytes = GGML_QUANT_SIZES[kind]
        if not all(shape) or shape[-1] % block_weights:
            raise _damaged(self._name, f"a tensor of {kind.name} has the shape {shape}")
        size = math.prod(shape) // block_weights * block_bytes
        return TensorInfo(kind.name, shape, part, self._number("Q"), size)

    def _floats(self, name: str, tensor: TensorInfo) -> list[float]:
        if tensor.type != "F32":
            raise _damaged(self._name, f"its {name} is not of F32")
        self._file.seek(min(tensor.start, self._file_size))
        self._left = min(self._file_size - tensor.start, _MAX_HEADER_BYTES)
        return self._numbers("f", tensor.size // 4)

    def _value(self, kind: int) -> Any:
        if kind != _ARRAY:
            return self._values(kind, 1)[0]
        return self._values(self._number("I"), self._number("Q"))

    def _values(self, kind: int, count: int) -> list[Any]:
        if kind in _NUMBERS:
            return self._numbers(_NUMBERS[kind], count)
        if kind != _STRING:  # llama.cpp takes no arrays of arrays either
            raise _damaged(self._name, f"its metadata has a value of type {kind}")
        self._require(8 * count)
        return [self._string() for _ in range(count)]

    def _string(self) -> str:
        return self._bytes(int.from_bytes(self._bytes(8), "little")).decode(errors="replace")

    def _number(self, letter: str) -> Any:
        return self._numbers(letter, 1)[0]

    def _numbers(self, letter: str, count: int) -> list[Any]:
        content = self._bytes(count * struct.calcsize(f"<{letter}"))
        return list(struct.unpack(f"<{count}{letter}", content))

    def _bytes(self, count: int) -> bytes:
        self._require(count)
        self._left -= count
        return self._file.read(count)

    def _require(self, count: int) -> None:
        if count > self._left:
            raise SetupError(
                f"{self._name} is cut off or damaged: it has no whole header in its "
                f"{self._file_size:,} bytes. Download it again."
            )


def _damaged(name: str, reason: str) -> SetupError:
    return SetupError(f"{name} is damaged: {reason}. Download it again.")
