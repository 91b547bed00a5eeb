"""Reads parts of tensors from a checkpoint's safetensors files.

The files are read, not mapped: the pages of a mapping would count as the process's memory until it
was closed, and opening it anew for each tensor would parse a header of megabytes each time.
"""

import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from torch import Tensor

from engine.weights.sources.aliases import alias_of
from kvrelay.internal.checkpoint.weight_files import read_header
from kvrelay.internal.errors import SetupError

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
_CHUNK_BYTES = 1 << 20


class FileTensor(NamedTuple):
    """A tensor that has not been read."""

    name: str
    dtype: torch.dtype | str  # the format's own name for a type that no weight of ours can have
    shape: tuple[int, ...]
    path: Path
    start: int
    size: int  # in bytes

    def __str__(self) -> str:
        return f"{self.name} is {self.dtype} {list(self.shape)}"

    def sliced(self, start: int, stop: int) -> "FileTensor":
        stride = self.size // self.shape[0]
        shape = (stop - start, *self.shape[1:])
        size = (stop - start) * stride
        return self._replace(shape=shape, start=self.start + start * stride, size=size)

    def reshaped(self, *shape: int) -> "FileTensor":
        assert math.prod(shape) == math.prod(self.shape)
        return self._replace(shape=shape)

    def read(self) -> Tensor:
        assert isinstance(self.dtype, torch.dtype)
        return self._bytes(0, self.size).view(self.dtype).view(self.shape)

    def rows(self, rows: Tensor) -> Tensor:
        """Reads from the first of `rows` to the last, so they must ascend and lie close."""
        first, last = int(rows[0]), int(rows[-1])
        return self.sliced(first, last + 1).read().index_select(0, rows - first)

    def chunks(self) -> Iterator[memoryview]:
        for start in range(0, self.size, _CHUNK_BYTES):
            yield self._bytes(start, min(_CHUNK_BYTES, self.size - start)).numpy().data

    def _bytes(self, start: int, size: int) -> Tensor:
        content = torch.empty(size, dtype=torch.uint8)
        try:
            with self.path.open("rb") as file:
                file.seek(self.start + start)
                if file.readinto(content.numpy().data) != size:
                    raise OSError("it was cut off while it was being read")
        except OSError as error:  # which the disk cache would take for a fault of its own
            raise _unreadable(self.path, error) from error
        return content


class TensorFiles(dict[str, FileTensor]):
    def __init__(self, paths: list[Path]) -> None:
        super().__init__((tensor.name, tensor) for path in paths for tensor in _tensors(path))
        if any(name.startswith("model.language_model.") for name in self):
            for name in list(self):
                self[_published_name(name)] = self.pop(name)
        self._aliases = {alias_of(name): name for name in self}

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or name in self._aliases

    def __missing__(self, name: str) -> FileTensor:
        if name in self._aliases:
            return self[self._aliases[name]]
        raise SetupError(
            f"The checkpoint lacks the tensor {name}, which config.json implies. Check that the "
            "weights, config.json and any --hf-overrides are of one model, or download it again."
        )

    def expect(
        self, name: str, shape: tuple[int, ...], dtypes: tuple[torch.dtype, ...] = FLOATS
    ) -> FileTensor:
        tensor = self[name]
        if tensor.shape != shape or tensor.dtype not in dtypes:
            kind = "floats" if dtypes == FLOATS else " or ".join(map(str, dtypes))
            raise mismatch(tensor, f"{kind} of {list(shape)}")
        return tensor


def digest_of(tensors: Iterable[FileTensor]) -> str:
    """Hashes the tensors' names, types and content, in whichever files they are."""
    digest = xxhash.xxh3_128()
    for tensor in sorted(tensors, key=lambda tensor: tensor.name):
        digest.update(f"{tensor.name} {tensor.dtype} {list(tensor.shape)}".encode())
        for chunk in tensor.chunks():
            digest.update(chunk)
    return digest.hexdigest()


def stamp_of(paths: Iterable[Path]) -> str:
    """Returns text that changes whenever one of the files may have."""
    stats = [path.stat() for path in paths]
    return repr([(s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in stats])


def mismatch(tensor: FileTensor, implied: str) -> SetupError:
    return SetupError(
        f"{tensor}, but config.json implies {implied}. "
        "Check that the weights, config.json and any --hf-overrides are of one model."
    )


def _published_name(name: str) -> str:
    """Undoes the names under which some releases of transformers save a multimodal model."""
    if name.startswith("lm_head."):
        return f"language_model.{name}"
    return name.replace("model.language_model.", "language_model.model.", 1)


def _tensors(path: Path) -> Iterator[FileTensor]:
    try:
        with safe_open(path, "pt"), path.open("rb") as file:  # the library checks the header
            header = read_header(file)
    except (SafetensorError, OSError, ValueError) as error:
        raise _unreadable(path, error) from error
    for name, (kind, shape, start, size) in header.items():
        yield FileTensor(name, _DTYPES.get(kind, kind), tuple(shape), path, start, size)


def _unreadable(path: Path, error: Exception) -> SetupError:
    return SetupError(f"Cannot read {path}: {error}. Download it again.")
