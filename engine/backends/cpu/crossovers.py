"""Finds the number of rows from which a linear's second method is the faster on this CPU.

Each format has a method for few rows, which reads weights straight into registers, and one for
many, which spends time on preparing them or on matrix tiles. csrc/kernels/linear/methods.h lists
them. A node times both once, and the answer is kept in the cache.
"""

import itertools
import os
import platform
import re
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np

from engine.backends.cpu import _native
from engine.backends.cpu.packed_model import native_weight
from engine.backends.cpu.packing import packed_bytes
from engine.backends.cpu.threads import start_pool
from engine.graph.batch import Batch, Entry
from engine.graph.program import Matrix
from engine.memory import Reservation
from engine.weights.disk_cache import DiskCache
from engine.weights.formats.format import WeightFormat

NEVER = 2**31 - 1
_ROWS = (2, 4, 8, 16, 32, 64, 192)
_TURNS = 5
_MATRIX = Matrix((("sample", 384),), 8192)  # many rows of it outgrow L2, as in large models
_SAMPLE_BYTES = 64 << 20
_PLAIN_BYTE = 0x3C  # repeated, it is an ordinary number in every type
_CLEAR_WIN = 0.85  # a ratio of times, after which more rows need not be tried
_MARGIN = 0.97  # and one that is needed at all, so that noise does not choose between equals


def find_crossovers(
    formats: Iterable[WeightFormat], build: str, cache: DiskCache
) -> dict[WeightFormat, int]:
    """Returns the crossover of each of `formats` but float32, which has one method."""
    return {each: _remembered(each, build, cache) for each in {*formats} - {WeightFormat.FLOAT32}}


def best_crossover(ratio_at: Callable[[int], float]) -> int:
    """Returns the crossover that loses least.

    `ratio_at(rows)` is the second method's time, divided by the first's.
    """
    ratios = {}
    for rows in _ROWS:
        ratios[rows] = ratio_at(rows) / _MARGIN
        if ratios[rows] < _CLEAR_WIN:
            break

    def cost(crossover: int) -> float:
        return float(np.prod([ratio for rows, ratio in ratios.items() if rows >= crossover]))

    return min([NEVER, *ratios], key=cost)


def _remembered(format: WeightFormat, build: str, cache: DiskCache) -> int:
    def measure() -> Iterator[memoryview]:
        crossover = best_crossover(_Race(format, build).ratio_at)
        yield memoryview(crossover.to_bytes(4, "little"))

    library = Path(_native.__file__).stat()
    name = f"crossover {format} {build} {_cpu_model()} {library.st_size} {library.st_mtime_ns}"
    return int.from_bytes(cache.get(name, 4, measure) or next(measure()), "little")


def _cpu_model() -> list[str]:
    facts = re.findall(r"^(?:model|cpu family|CPU part).*", Path("/proc/cpuinfo").read_text(), re.M)
    return sorted({platform.machine(), *facts})


class _Race:
    """Times both methods on one thread's clock, which other processes disturb least.

    Each run takes the next of several made-up matrices, so weights come from memory as in a step.
    """

    def __init__(self, format: WeightFormat, build: str) -> None:
        size = packed_bytes(_MATRIX, format)
        count = _SAMPLE_BYTES // size
        self._memory = Reservation(count * size, huge_pages=True).bytes.fill_(_PLAIN_BYTE).numpy()
        widths = (_MATRIX.inputs, _MATRIX.outputs)
        buffers = [_native.Buffer(width, _native.Extent.BATCH) for width in widths]
        x, out = (_native.Value(buffer, 0, width) for buffer, width in enumerate(widths))
        graph = _native.Graph(build, buffers, 1, 1, 16)
        for packed, crossover in itertools.product(self._memory.reshape(count, size), (NEVER, 0)):
            graph.linear(out, x, native_weight(packed, _MATRIX, format, crossover), None, None)
        most = max(_ROWS)
        pool = start_pool([min(os.sched_getaffinity(0))], pin=False)
        self._workspace = _native.Workspace(graph, pool, most, most, 1, 0)
        self._workspace.buffer(0)[:] = 1
        self._workspace.buffer(1)[:] = 0
        unused_kv = np.zeros((1, 1, 1, 2, most, 16 * 4), np.uint8)
        self._workspace.load(Batch([Entry([0] * most, 0, [0])]), unused_kv, _native.KvType.float32)
        self._first_ops = itertools.cycle(range(0, 2 * count, 2))

    def ratio_at(self, rows: int) -> float:
        ratios = (self._seconds(1, rows) / self._seconds(0, rows) for _ in range(_TURNS))
        return statistics.median(ratios)

    def _seconds(self, method: int, rows: int) -> float:
        op = next(self._first_ops) + method
        started = time.thread_time()
        self._workspace.run(range(op, op + 1), range(rows), range(1))
        return max(time.thread_time() - started, 1e-9)
