"""What quantisation costs on a text, as perplexity and as KL divergence from float32.

The method is llama-perplexity's, so that the figures can stand side by side: the text is cut into
pieces of 512 tokens, and the second half of each is scored. The first half's KV comes from a
prefill node.
"""

import argparse
import math
import re
import subprocess
import tempfile
from collections.abc import Iterable
from pathlib import Path

import torch
from tokenizers import Tokenizer
from torch import Tensor

from benchmarks.lib import report
from benchmarks.lib.contenders import compute_threads
from benchmarks.perplexity.baseline import LOGPROB_RANGE, Baseline, write_baseline
from benchmarks.perplexity.scoring import PIECE, Storage, in_float32, through_prefill_node
from engine.backends.cpu.packed_model import PackedModel
from engine.loading.opened_model import OpenedModel
from engine.settings import EngineSettings
from kvrelay.internal.checkpoint.checkpoint import Checkpoint

STORAGES = {
    "16-bit": Storage(),
    "int8": Storage("int8"),
    "int4": Storage("int4"),
    "16-bit+int8-kv": Storage(None, "int8"),
    "int8+int8-kv": Storage("int8", "int8"),
    "int4+int8-kv": Storage("int4", "int8"),
}
# Each figure's label in llama-perplexity's output, and the unit that it has there.
_LLAMA_FIGURES = {
    "perplexity": (r"Mean PPL\(Q\)", 1),
    "kl_divergence": (r"Mean +KLD", 1),
    "same_top_token": (r"Same top p", 0.01),
}


def figures(baseline: Baseline, logprobs: Iterable[Tensor]) -> dict[str, float]:
    """`logprobs` has [scored position, vocabulary] for each piece."""
    losses = []
    divergences = []
    agreements = []
    for index, ours in enumerate(logprobs):
        exact = baseline.logprobs(index)
        following = torch.tensor(baseline.pieces[index][-len(ours) :])
        weights = exact.exp() * (exact > -LOGPROB_RANGE)
        losses.append(-ours.gather(1, following[:, None]))
        divergences.append((weights * (exact - ours)).sum(1))
        agreements.append(ours.argmax(1) == exact.argmax(1))
    return {
        "perplexity": math.exp(torch.cat(losses).mean()),
        "kl_divergence": float(torch.cat(divergences).mean()),
        "same_top_token": float(torch.cat(agreements).float().mean()),
    }


def gguf_figures(program: str, gguf: str, baseline: Path) -> dict[str, float]:
    command = [program, "-m", gguf, "-c", str(PIECE), "-t", str(compute_threads())]
    command += ["--kl-divergence", "--kl-divergence-base", str(baseline)]
    output = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    return {
        name: float(re.findall(rf"{label} *: *(\S+)", output)[0]) * unit
        for name, (label, unit) in _LLAMA_FIGURES.items()
    }


def memory_to_file(gguf: str) -> float:
    """Returns the size of a CPU node's packed weights, divided by that of their files."""
    model = OpenedModel.of(EngineSettings(model=gguf))
    packed = PackedModel(model.program, model.source, model.precision.on_cpu())
    return packed.bytes / sum(path.stat().st_size for path in model.checkpoint.weight_paths())


def cut_text(text: Path, folder: Path, most: int) -> list[list[int]]:
    tokens = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text.read_text()).ids
    starts = range(0, len(tokens) - PIECE + 1, PIECE)[:most]
    return [tokens[start : start + PIECE] for start in starts]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default=report.SMOLLM2)
    parser.add_argument("--pieces", type=int, default=24)
    parser.add_argument("--weights", nargs="*", choices=STORAGES, default=list(STORAGES)[:4])
    parser.add_argument(
        "--baseline", type=Path, help="keeps the model's float32 logprobs for later runs"
    )
    parser.add_argument(
        "--llama-perplexity",
        nargs="+",
        default=[None],
        metavar=("PROGRAM", "MODEL.gguf"),
        help="scores each file with llama.cpp, and with kvrelay",
    )
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    folder = Checkpoint.find(args.model, weights=True).folder
    pieces = cut_text(args.text, folder, args.pieces)
    if not pieces:
        raise SystemExit(f"{args.text} has fewer than {PIECE} tokens.")

    with tempfile.TemporaryDirectory() as scratch:
        path = args.baseline or Path(scratch, "baseline")
        if not path.exists():
            write_baseline(path, pieces, in_float32(str(folder), pieces))
        baseline = Baseline.read(path)
        if baseline.pieces != pieces:
            raise SystemExit(f"{path} is of another text, tokenizer or number of pieces.")

        exact = map(baseline.logprobs, range(len(pieces)))
        results = [report.show({"weights": "float32"} | figures(baseline, exact))]
        for name in args.weights:
            logprobs = through_prefill_node(str(folder), STORAGES[name], pieces)
            results.append(report.show({"weights": name} | figures(baseline, logprobs)))
        program, *ggufs = args.llama_perplexity
        for gguf in ggufs:
            row = {"weights": Path(gguf).name} | gguf_figures(program, gguf, path)
            results.append(report.show(row | {"engine": "llama.cpp"}))
            ours = figures(baseline, through_prefill_node(gguf, Storage(), pieces))
            ours["memory_to_file"] = memory_to_file(gguf)
            results.append(report.show(row | ours | {"engine": "kvrelay"}))
    report.save("perplexity", results)


if __name__ == "__main__":
    main()
