"""A 32,768-token prompt: the prefill node's memory, and what the head-by-head order gives."""

import argparse
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil

from benchmarks.dummy_model import write_dummy
from benchmarks.lib import report
from benchmarks.lib.client import kvrelay_server
from engine.graph.backend import Capacity
from engine.graph.batch import Batch, Entry
from engine.graph.plan import StageKind
from engine.kv.static import StaticKv
from engine.loading.loader import load_model
from engine.models import read_config
from engine.settings import EngineSettings
from kvrelay.internal.checkpoint.checkpoint import Checkpoint

TOKENS = 32_768


def memory(folder: Path) -> dict[str, Any]:
    with kvrelay_server(str(folder), "--load-format=dummy") as server:
        children = psutil.Process(server.pid).children()
        (node,) = [child for child in children if "prefill" in child.cmdline()]
        Path(f"/proc/{node.pid}/clear_refs").write_text("5")  # resets the peak
        before = _peak_bytes(node.pid)
        seconds = server.first_token_seconds(TOKENS)
        grown = _peak_bytes(node.pid) - before
    decoder = read_config(Checkpoint(folder).config).decoder
    attention = decoder.layers[0].attention
    kv = TOKENS * len(decoder.layers) * attention.kv_heads * attention.head_dim * 2 * 2
    # The least that a layer needs in float32: the residual stream, queries and attention's output.
    activations = TOKENS * (decoder.hidden_size + 2 * attention.heads * attention.head_dim) * 4
    sizes = {"grown_mb": grown, "kv_mb": kv, "activations_mb": activations}
    ratio = grown / (kv + activations)
    return {"ttft_s": seconds, **{name: size / 1e6 for name, size in sizes.items()}, "ratio": ratio}


def _peak_bytes(pid: int) -> int:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024


def head_order(folder: Path) -> dict[str, Any]:
    """One layer's attention for the prompt's last queries, as the same tiles in two orders."""
    engine = load_model(EngineSettings(model=str(folder), load_format="dummy"))
    backend, heads, band = (
        engine.backend,
        range(engine.cache_spec.heads),
        128 * engine.host.pool.width(),
    )
    kv = StaticKv(engine.cache_spec, TOKENS, slots=1).tensor.normal_()
    rows = 8 * band
    workspace = backend.workspace(Capacity(rows, rows, sequences=1, samples=0))
    workspace.load(Batch([Entry(range(rows), TOKENS - rows, [0])]), kv)
    workspace.run(backend.plan.stages[0].ops, range(rows), heads)
    ops = next(stage.ops for stage in backend.plan.stages if stage.kind is StageKind.ATTENTION)

    bands = [range(start, start + band) for start in range(0, rows, band)]
    orders = {
        "head_by_head_s": [(part, head) for head in heads for part in bands],
        "heads_interleaved_s": [(part, head) for part in bands for head in heads],
    }
    seconds: dict[str, list[float]] = {name: [] for name in orders}
    for _ in range(5):
        for name, order in orders.items():
            began = time.perf_counter()
            for part, head in order:
                workspace.run(ops, part, range(head, head + 1))
            seconds[name].append(time.perf_counter() - began)
    return {name: statistics.median(values) for name, values in seconds.items()}


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    with tempfile.TemporaryDirectory() as name:
        write_dummy("long", Path(name))
        report.save("long_prompt", [report.show(each(Path(name))) for each in (memory, head_order)])


if __name__ == "__main__":
    main()
