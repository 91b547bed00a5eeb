"""What `--kv-cache-dtype int8` gives one stream deep into a context, in the bare engine.

One model's steps take turns on a 16-bit cache and an int8 one, which hold the same random KV.
"""

import argparse
import statistics
import time
from dataclasses import replace

import torch

from benchmarks.lib import report
from engine.graph.backend import Capacity, run_whole
from engine.graph.batch import Batch, Entry, SamplingParams
from engine.kv.paged import PagedKv
from engine.kv.spec import to_rows
from engine.loading.loader import load_model
from engine.settings import EngineSettings
from kvrelay.internal.scheduling.prefix_keys import BLOCK_TOKENS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--quantization", choices=["int8", "int4"], default="int4")
    parser.add_argument("--context", type=int, default=4096)
    parser.add_argument("--steps", type=int, default=32)
    args = parser.parse_args()

    engine = load_model(EngineSettings(model=args.model, quantization=args.quantization))
    engine.host.pool.pin_caller()
    spec = engine.cache_spec.without_windows()
    pages = range((args.context + args.steps) // BLOCK_TOKENS + 1)
    page = torch.randn(spec.layers, spec.heads, 2, BLOCK_TOKENS, spec.dim)
    caches = {}
    for name, dtype in (("16-bit", spec.dtype), ("int8", torch.int8)):
        caches[name] = PagedKv(replace(spec, dtype=dtype), len(pages)).tensor
        caches[name][:] = to_rows(page, dtype)

    workspace = engine.backend.workspace(Capacity(1, 1, sequences=1, samples=1))
    seconds: dict[str, list[float]] = {name: [] for name in caches}
    for step in range(args.steps):
        batch = Batch([Entry([step], args.context + step, pages, SamplingParams())])
        for name, kv in caches.items():
            began = time.perf_counter()
            run_whole(engine.backend, workspace, batch, kv)
            seconds[name].append(time.perf_counter() - began)
    rates = {name: 1 / statistics.median(times) for name, times in seconds.items()}
    row = {"context": args.context, **rates, "ratio": rates["int8"] / rates["16-bit"]}
    report.save("int8_kv", [report.show(row)])


if __name__ == "__main__":
    main()
