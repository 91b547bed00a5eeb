"""The rates of the CPU's attention kernels on random KV, and what the order of heads gives."""

import argparse
import os
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch

from benchmarks.lib import report
from engine.backends.cpu import _native
from engine.backends.cpu.threads import start_pool
from engine.graph.backend import Capacity
from engine.graph.batch import Batch, Entry
from engine.graph.ops import HeadShape
from engine.graph.recorder import Ops
from engine.kv.paged import PagedKv
from engine.kv.spec import CacheSpec, to_rows
from engine.loading.kernel_sets import CpuKernels
from engine.weights.formats.precision import Precision
from kvrelay.internal.scheduling.prefix_keys import BLOCK_TOKENS

SHAPES = {
    "SmolLM2-1.7B": HeadShape(dim=64, group=1, kv_heads=32),
    "Llama-3.1-8B": HeadShape(dim=128, group=4, kv_heads=8),
}
CONTEXT = 4096
LONG_CONTEXT = 32_768  # one layer's KV is then 268 MB on the 1.7B, and one head's 8 MB
DECODE_LAYERS = 16  # so that the KV comes from memory
TILE_QUERIES = 384


class Attention:
    """Some layers' attention, for `rows` queries after `context` positions of random KV."""

    def __init__(
        self,
        kernels: CpuKernels,
        heads: HeadShape,
        dtype: torch.dtype,
        context: int,
        rows: int,
        layers: int = 1,
    ) -> None:
        ops = Ops(layers, heads.kv_heads, heads.dim)
        queries = ops.input(heads.group * heads.kv_width)
        outputs = [ops.attention(queries, layer, heads.dim**-0.5) for layer in range(layers)]
        program = ops.finish(outputs[-1])
        pages = (context + rows) // BLOCK_TOKENS + 1
        kv = PagedKv(CacheSpec.of(program, dtype), pages)
        kv.tensor[:] = to_rows(torch.randn(*kv.tensor.shape[1:-1], heads.dim), dtype)
        backend = kernels.load(program, Precision("float32"))
        self._workspace = backend.workspace(Capacity(rows, rows, sequences=1, samples=0))
        self._workspace.view(queries).normal_()
        self._workspace.load(Batch([Entry([0] * rows, context, range(pages))]), kv.tensor)
        self._ops = range(layers)
        self._whole = [(range(rows), range(heads.kv_heads))]
        self.bytes = context * kv.spec.full_token_bytes
        self.flops = layers * 4 * queries.width * rows * (context + rows / 2)

    def run(self, pieces: list[tuple[range, range]] | None = None) -> None:
        """Each piece is some rows and some KV heads."""
        for rows, heads in pieces or self._whole:
            self._workspace.run(self._ops, rows, heads)


def best_seconds(contenders: Mapping[str, Callable[[], None]], turns: int) -> dict[str, float]:
    best = dict.fromkeys(contenders, float("inf"))
    for _ in range(turns):
        for name, run in contenders.items():
            began = time.perf_counter()
            run()
            best[name] = min(best[name], time.perf_counter() - began)
    return best


def prefill(kernels: CpuKernels) -> Iterator[dict[str, Any]]:
    for model, heads in SHAPES.items():
        rows = TILE_QUERIES // heads.group
        cases = {
            name: Attention(kernels, heads, getattr(torch, name), CONTEXT // 2, rows)
            for name in ("float32", "bfloat16")
        }
        seconds = best_seconds({name: case.run for name, case in cases.items()}, turns=9)
        rates = {f"{name}_gflops": case.flops / seconds[name] / 1e9 for name, case in cases.items()}
        yield {"work": "prefill", "heads_of": model, **rates}


def decode(kernels: CpuKernels) -> Iterator[dict[str, Any]]:
    for model, heads in SHAPES.items():
        for rows in (1, 4, 8):
            cases = {
                name: Attention(kernels, heads, getattr(torch, name), CONTEXT, rows, DECODE_LAYERS)
                for name in ("bfloat16", "int8")
            }
            seconds = best_seconds({name: case.run for name, case in cases.items()}, turns=9)
            rates = {
                f"{name}_gb_s": case.bytes / seconds[name] / 1e9 for name, case in cases.items()
            }
            yield {"work": "decode", "heads_of": model, "rows": rows, **rates}


def order(kernels: CpuKernels) -> Iterator[dict[str, Any]]:
    """Times the same tiles of a long prompt's last queries, with each head's together and apart.

    Tiles narrower than a pass's read the KV more often, as a faster CPU would.
    """
    heads = SHAPES["SmolLM2-1.7B"]
    each_head = [range(head, head + 1) for head in range(heads.kv_heads)]
    for tile in (TILE_QUERIES, 32):
        band = tile * kernels.pool.width()
        bands = [range(band), range(band, 2 * band)]
        case = Attention(kernels, heads, torch.bfloat16, LONG_CONTEXT, 2 * band)
        orders = {
            "head_by_head_s": [(rows, head) for head in each_head for rows in bands],
            "heads_interleaved_s": [(rows, head) for rows in bands for head in each_head],
        }
        runs = {name: partial(case.run, pieces) for name, pieces in orders.items()}
        yield {"work": "order", "tile_queries": tile, **best_seconds(runs, turns=3)}


def main() -> None:
    works = {work.__name__: work for work in (prefill, decode, order)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--works", nargs="+", choices=works, default=list(works))
    parser.add_argument("--kernels", choices=_native.builds(), default=_native.builds()[0])
    args = parser.parse_args()
    torch.set_num_threads(1)
    kernels = CpuKernels(args.kernels, start_pool(sorted(os.sched_getaffinity(0))))
    kernels.pool.pin_caller()
    rows = [report.show(row) for name in args.works for row in works[name](kernels)]
    report.save("attention", rows)


if __name__ == "__main__":
    main()
