"""The prefill node's memory for a prompt of 32,768 tokens."""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import psutil

from benchmarks.dummy_model import write_dummy
from benchmarks.lib import report
from benchmarks.lib.client import kvrelay_server
from engine.models import read_config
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
    attention = decoder.attentions[0]
    kv = TOKENS * len(decoder.layers) * attention.kv_heads * attention.head_dim * 2 * 2
    # The least that a layer needs in float32: the residual stream, queries and attention's output.
    activations = TOKENS * (decoder.hidden_size + 2 * attention.heads * attention.head_dim) * 4
    sizes = {"grown_mb": grown, "kv_mb": kv, "activations_mb": activations}
    ratio = grown / (kv + activations)
    return {"ttft_s": seconds, **{name: size / 1e6 for name, size in sizes.items()}, "ratio": ratio}


def _peak_bytes(pid: int) -> int:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    with tempfile.TemporaryDirectory() as name:
        write_dummy("long", Path(name))
        report.save("long_prompt", [report.show(memory(Path(name)))])


if __name__ == "__main__":
    main()
