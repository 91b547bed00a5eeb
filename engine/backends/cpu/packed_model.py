"""All of a program's matrices, packed end to end in one piece of memory."""

import itertools
import logging
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import xxhash
from numpy.typing import NDArray

from engine.backends.cpu import _native
from engine.backends.cpu.packing import pack, packed_bytes
from engine.graph.program import Matrix, Program
from engine.memory import Reservation
from engine.weights.disk_cache import DiskCache
from engine.weights.formats.format import WeightFormat
from engine.weights.formats.precision import Precision
from engine.weights.held import MatrixReader, held_formats
from engine.weights.sources.source import Source

log = logging.getLogger(__name__)


def native_weight(
    packed: NDArray[np.uint8], matrix: Matrix, format: WeightFormat, crossover: int
) -> _native.Weight:
    """Returns a packed matrix as the kernels take it. crossovers.py says what `crossover` is."""
    return _native.Weight(packed, _native.Format[format], matrix.outputs, matrix.inputs, crossover)


class PackedModel:
    """A program's packed matrices. Their places follow from the program, so no index is kept."""

    def __init__(self, program: Program, source: Source, precision: Precision) -> None:
        self.source = source
        self.dtype = precision.dtype
        self.formats = held_formats(program, source, precision)
        sizes = [packed_bytes(matrix, format) for matrix, format in self.formats.items()]
        bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
        self._places = {m: slice(*pair) for m, pair in zip(self.formats, bounds, strict=True)}
        self.bytes = sum(sizes)

    def __getitem__(self, matrix: Matrix) -> NDArray[np.uint8]:
        return self._memory[self._places[matrix]]

    def copy_name(self, weights: str, cpu: int) -> str:
        """Names the copy of these weights that serves a CPU.

        Each NUMA node gets a file of its own, whose pages lie where they were first touched.
        """
        numa = [path.name for path in Path(f"/sys/devices/system/cpu/cpu{cpu}").glob("node*")]
        # The same tensors mean other weights under another scheme.
        formats = {matrix: str(format) for matrix, format in self.formats.items()}
        layout = xxhash.xxh3_128_hexdigest(f"{self.source.scheme} {formats}".encode())
        return f"weights {weights} {layout} {numa}"

    def load_cached(self, cache: DiskCache, digest: str, cpu: int) -> bool:
        """Maps the weights from the cache, packing them there if need be. False if it cannot."""
        content = cache.get(self.copy_name(digest, cpu), self.bytes, self._pieces)
        if content is not None:
            self._memory: NDArray[np.uint8] = np.frombuffer(content, np.uint8)
        return content is not None

    def load_private(self) -> None:
        """Packs the weights into memory of this process alone."""
        self._memory = Reservation(self.bytes, huge_pages=True).bytes.numpy()
        start = 0
        for piece in self._pieces():
            self._memory[start : start + len(piece)] = piece
            start += len(piece)

    def _pieces(self) -> Iterator[memoryview]:
        reported = time.monotonic()
        for matrix, format in self.formats.items():
            if time.monotonic() - reported > 2:
                reported = time.monotonic()
                log.info("Packing weights: %d%%", 100 * self._places[matrix].start // self.bytes)
            yield from pack(MatrixReader(self.source, matrix, format))
