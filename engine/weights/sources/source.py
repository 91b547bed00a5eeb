"""Where weights come from: a checkpoint's safetensors files, or a random generator."""

from functools import cache
from itertools import zip_longest
from typing import Protocol

import torch
import xxhash
from torch import Tensor

from engine.graph.program import Table, Vector
from engine.weights.formats.stored import Floats, Stored
from engine.weights.sources.layouts import open_weight
from engine.weights.sources.scheme import Scheme, parse_scheme
from engine.weights.sources.stacks import StackedExpert, open_slice
from engine.weights.sources.tensor_files import TensorFiles, digest_of, stamp_of
from kvrelay.internal.checkpoint.checkpoint import Checkpoint
from kvrelay.internal.checkpoint.weight_files import checked_weight_paths


class Source(Protocol):
    scheme: Scheme | None

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """Reads a whole tensor of floats."""

    def open(self, name: str, shape: tuple[int, int], index: int | None = None) -> Stored:
        """Opens a weight, or one slice of a stack of them. That is cheap until it is read."""

    def digest(self) -> str:
        """Returns a hash of the content, which is the same however it is split into files."""

    def stamp(self) -> str:
        """Returns text that changes whenever the content may have. It reads no weights."""


def read_vector(source: Source, vector: Vector) -> Tensor:
    if vector.taps:
        ((name, size),) = vector.parts
        return source.read(name, (size, 1, vector.taps))[:, 0].T.float().flatten()
    parts = [source.read(name, (size,)).float() for name, size in vector.parts]
    return torch.cat(parts) + vector.offset


def read_table(source: Source, table: Table) -> Tensor:
    whole = source.read(table.name, table.shape).float()
    return whole[list(table.rows)] if table.rows else whole


class Safetensors:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.scheme = parse_scheme(checkpoint.config)
        self._paths = checked_weight_paths(checkpoint)
        self._files = TensorFiles(self._paths)

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if stacked := StackedExpert.find(self._files, name):
            return stacked.bias(shape[0])
        return self._files.expect(name, shape).read()

    def open(self, name: str, shape: tuple[int, int], index: int | None = None) -> Stored:
        if stacked := StackedExpert.find(self._files, name):
            return stacked.weight(*shape, self.scheme)
        if index is None:
            return open_weight(self._files, self.scheme, name, shape)
        return open_slice(self._files, self.scheme, name, index, shape)

    def has(self, name: str) -> bool:
        return name in self._files

    def equal(self, first: str, second: str) -> bool:
        pairs = zip_longest(self._files[first].chunks(), self._files[second].chunks())
        return all(a and b and bytes(a) == bytes(b) for a, b in pairs)

    def digest(self) -> str:
        return digest_of(self._files.values())

    def stamp(self) -> str:
        return stamp_of(self._paths)


class RandomWeights:
    """Dummy weights, which are the same on every node, and keep activations near 1."""

    scheme: Scheme | None = None

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        generator = torch.Generator().manual_seed(xxhash.xxh32_intdigest(name.encode()))
        if not shape:
            return torch.empty(shape).uniform_(-1.5, 1.5, generator=generator)
        if len(shape) == 1:
            return torch.empty(shape).uniform_(0.5, 1.5, generator=generator)
        bound = (3 / shape[-1]) ** 0.5
        return torch.empty(shape).uniform_(-bound, bound, generator=generator)

    def open(self, name: str, shape: tuple[int, int], index: int | None = None) -> Stored:
        whole = cache(lambda: self.read(name if index is None else f"{name}.{index}", shape))
        return Floats(lambda rows: whole()[rows])

    def digest(self) -> str:
        return "dummy"

    def stamp(self) -> str:
        return "dummy"
