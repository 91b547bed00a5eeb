"""What quantisation costs, as perplexity on a text.

The method is llama-perplexity's, so that the figures can stand side by side: the text is cut into
pieces of 512 tokens, and the second half of each is scored.
"""

import argparse
import math
from pathlib import Path
from typing import Literal

import torch
from tokenizers import Tokenizer

from benchmarks.lib import report
from engine.graph.backend import Capacity, run_whole
from engine.graph.batch import Batch, Entry, SamplingParams
from engine.kv.paged import PagedKv
from engine.loading.loader import load_model
from engine.settings import EngineSettings
from kvrelay.internal.checkpoint.checkpoint import Checkpoint
from kvrelay.internal.scheduling.prefix_keys import BLOCK_TOKENS

PIECE = 512
SCORED = PIECE // 2 - 1


def perplexity(
    model: str, quantization: Literal["int8", "int4"] | None, pieces: list[list[int]]
) -> float:
    engine = load_model(EngineSettings(model=model, quantization=quantization))
    kv = PagedKv(engine.cache_spec.without_windows(), PIECE // BLOCK_TOKENS)
    workspace = engine.backend.workspace(Capacity(PIECE, PIECE, sequences=1, samples=SCORED))
    logits, loss = workspace.view(engine.backend.program.output), 0.0
    for piece in pieces:
        batch = Batch(
            [Entry(piece[:-1], 0, range(kv.num_pages), SamplingParams(), logit_rows=SCORED)]
        )
        run_whole(engine.backend, workspace, batch, kv.tensor)
        loss += float(torch.nn.functional.cross_entropy(logits, torch.tensor(piece[-SCORED:])))
    return math.exp(loss / len(pieces))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default=report.SMOLLM2)
    parser.add_argument("--pieces", type=int, default=24)
    args = parser.parse_args()

    folder = Checkpoint.find(args.model, weights=True).folder
    tokens = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(args.text.read_text()).ids
    starts = range(0, len(tokens) - PIECE + 1, PIECE)[: args.pieces]
    pieces = [tokens[start : start + PIECE] for start in starts]
    results = [
        report.show({"weights": q or "16-bit", "perplexity": perplexity(str(folder), q, pieces)})
        for q in (None, "int8", "int4")
    ]
    report.save("perplexity", results)


if __name__ == "__main__":
    main()
