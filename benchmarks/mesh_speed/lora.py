"""Requests for four LoRA adapters in one batch, against a server of the base model alone.

The adapters are random, and change every linear of every layer. The target is a ratio of 0.75.
"""

import argparse
import json
import statistics
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice
from pathlib import Path

import torch
from safetensors.torch import save_file

from benchmarks.lib import report
from benchmarks.lib.client import Server, kvrelay_server, random_prompt
from benchmarks.lib.contenders import decode_rate
from engine.loading.opened_model import OpenedModel
from engine.settings import EngineSettings

_ADAPTERS = ("a", "b", "c", "d")
_SHORT_PROMPT = 8


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=report.SMOLLM2_LARGE)
    parser.add_argument("--quantization", choices=["int8", "int4"])
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--streams", type=int, nargs="+", default=[4, 16])
    parser.add_argument("--tokens", type=int, default=40, help="of each stream")
    parser.add_argument("--prompt", type=int, default=512, help="tokens of the timed prefill")
    parser.add_argument("--turns", type=int, default=3)
    args = parser.parse_args()

    def rate(server: Server, names: Sequence[str], streams: int) -> float:
        if streams:
            return _decode(server, list(islice(cycle(names), streams)), args.tokens)
        prompt = random_prompt(args.prompt)
        return len(prompt) / server.complete(prompt, model=names[0]).seconds

    flags = ["--served-model-name=base", "--kv-cache-memory-bytes=512M", "--max-model-len=2048"]
    flags += [f"--quantization={args.quantization}"] if args.quantization else []
    rows = []
    with (
        tempfile.TemporaryDirectory() as folder,
        kvrelay_server(args.model, *flags) as base,
        kvrelay_server(args.model, *flags, *_save_adapters(args.model, args.rank, folder)) as lora,
    ):
        for streams in (*args.streams, 0):
            turns = [
                (rate(base, ["base"], streams), rate(lora, _ADAPTERS, streams))
                for _ in range(args.turns)
            ]
            plain, adapted = map(statistics.median, zip(*turns, strict=True))
            work = f"decode {streams} streams" if streams else f"prefill {args.prompt}"
            row = {"work": work, "base": plain, "adapters": adapted, "ratio": adapted / plain}
            rows.append(report.show(row))
    report.save(f"lora_{args.quantization or '16-bit'}", rows)


def _decode(server: Server, names: Sequence[str], tokens: int) -> float:
    """Returns the tokens per second of one stream for each name, all at once."""
    with ThreadPoolExecutor(len(names)) as pool:
        calls = [
            pool.submit(server.stream, random_prompt(_SHORT_PROMPT), tokens, [], model=name)
            for name in names
        ]
        return decode_rate([call.result() for call in calls])


def _save_adapters(model: str, rank: int, folder: str) -> list[str]:
    """Writes the adapters in PEFT's format, and returns the flags that serve them."""
    program = OpenedModel.of(EngineSettings(model=model)).program
    layers = program.instructions[: program.first_sampled_op]
    matrices = [each.args["weight"] for each in layers if each.op == "linear"]
    for adapter in _ADAPTERS:
        tensors = {}
        for matrix in matrices:
            for name, outputs in matrix.parts:
                module = f"base_model.model.{name.removesuffix('.weight')}"
                tensors[f"{module}.lora_A.weight"] = 0.01 * torch.randn(rank, matrix.inputs)
                tensors[f"{module}.lora_B.weight"] = 0.01 * torch.randn(outputs, rank)
        path = Path(folder, adapter)
        path.mkdir()
        save_file(tensors, path / "adapter_model.safetensors")
        config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank}
        (path / "adapter_config.json").write_text(json.dumps(config))
    return [f"--lora-modules={adapter}={Path(folder, adapter)}" for adapter in _ADAPTERS]


if __name__ == "__main__":
    main()
