"""Checkpoints that their formats' own tools make from a real model, under `kvrelay serve`.

Each scores a text, and continues it through a prefill node. The tool then reads its files back, and
scores the same tokens in float32. Calibration is minimal, so this does not compare the formats.
"""

import argparse
import json
import math
import os
import subprocess
import tempfile
from pathlib import Path
from statistics import fmean
from typing import Any

from tokenizers import Tokenizer

from benchmarks.lib import report
from benchmarks.lib.client import kvrelay_server
from benchmarks.lib.documents import TEXT
from kvrelay.internal.checkpoint.checkpoint import Checkpoint

# The flag that names each kind's Python. That of llm-compressor is one of its presets.
TOOLS = {"AWQ": "autoawq", "GPTQ": "gptqmodel", "W4A16_ASYM": "llmcompressor"}
_SCRIPT = Path(__file__).parents[1] / "lib/peers/on_quantizers.py"
_TEXT_TOKENS = 512  # that are scored. The tools calibrate on others
_NEW_TOKENS = 32


def run_tool(python: str, *arguments: str | Path, tokens: list[int]) -> None:
    command = [python, _SCRIPT, *arguments]
    # GPTQModel needs two workers, and by default has one on a machine of two cores.
    variables = {"GPTQMODEL_CPU_WORKERS": "2", **os.environ}
    done = subprocess.run(
        command, input=json.dumps(tokens), env=variables, capture_output=True, text=True
    )
    if done.returncode:
        raise SystemExit(f"{python} failed:\n{done.stderr[-3000:]}")


def compare(python: str, kind: str, folder: Path, text: list[int]) -> dict[str, Any]:
    with kvrelay_server(str(folder), "--disaggregate=always") as server:
        echoed = server.complete(text, echo=True, logprobs=0)
        continued = server.complete(text, max_tokens=_NEW_TOKENS, logprobs=0, return_token_ids=True)
    if continued.headers["x-kvrelay-prefill"] == "local":
        raise SystemExit("The prompt did not go through the prefill node.")
    (answer,) = continued.body["choices"]
    scored = echoed.body["choices"][0]["logprobs"]["token_logprobs"][1 : len(text)]
    with tempfile.NamedTemporaryFile() as result:
        run_tool(python, "score", kind, folder, result.name, tokens=text + answer["token_ids"])
        expected = json.load(result)

    def mean_error(ours: list[float], theirs: list[float]) -> float:
        return fmean(abs(a - b) for a, b in zip(ours, theirs, strict=True))

    of_text, of_answer = expected[: len(scored)], expected[len(scored) :]
    return {
        "kind": kind,
        "perplexity": math.exp(-fmean(scored)),
        "tool_perplexity": math.exp(-fmean(of_text)),
        "text_logprob_error": mean_error(scored, of_text),
        "answer_logprob_error": mean_error(answer["logprobs"]["token_logprobs"], of_answer),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="keeps the checkpoints for later runs")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    for tool in TOOLS.values():
        parser.add_argument(f"--{tool}", metavar="PYTHON", help="of an environment that has it")
    args = parser.parse_args()
    pythons = {kind: python for kind, tool in TOOLS.items() if (python := getattr(args, tool))}
    if not pythons:
        parser.error("give the Python of at least one tool")

    model = Checkpoint.find(args.model, weights=True).folder
    tokens = Tokenizer.from_file(str(model / "tokenizer.json")).encode(TEXT[:40_000]).ids
    text, calibration = tokens[:_TEXT_TOKENS], tokens[-_TEXT_TOKENS:]
    rows = []
    for kind, python in pythons.items():
        folder = args.folder / f"{args.model.replace('/', '--')}-{kind}"
        if not (folder / "tokenizer.json").exists():
            run_tool(python, "quantize", kind, folder, model, tokens=calibration)
        rows.append(report.show(compare(python, kind, folder, text)))
    report.save("quantized_checkpoints", rows)


if __name__ == "__main__":
    main()
