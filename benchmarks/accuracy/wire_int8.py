"""What `--kv-wire-dtype int8` does to logprobs, on passages of a text."""

import argparse
import statistics
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from benchmarks.lib import report
from benchmarks.lib.client import kvrelay_server
from kvrelay.internal.checkpoint.checkpoint import Checkpoint

PASSAGES, PROMPT, OUTPUT = 32, 512, 16

Answers = list[list[tuple[str, float]]]  # each greedy token, and its logprob


def answers(model: str, prompts: list[list[int]], flag: str) -> Answers:
    with kvrelay_server(model, "--disaggregate=always", flag) as server:
        bodies = [server.complete(p, max_tokens=OUTPUT, logprobs=0).body for p in prompts]
    logprobs = [body["choices"][0]["logprobs"] for body in bodies]
    return [list(zip(each["tokens"], each["token_logprobs"], strict=True)) for each in logprobs]


def difference(flag: str, ours: Answers, exact: Answers) -> dict[str, Any]:
    """Each answer counts up to its first other token, after which the contexts differ."""
    errors, departures = [], 0
    for answer, expected in zip(ours, exact, strict=True):
        for (token, logprob), (right, value) in zip(answer, expected, strict=True):
            if token != right:
                departures += 1
                break
            errors.append(abs(logprob - value))
    return {
        "flag": flag,
        "mean_error": statistics.mean(errors),
        "max_error": max(errors),
        "same_token_share": len(errors) / (len(errors) + departures),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default=report.SMOLLM2)
    args = parser.parse_args()

    folder = Checkpoint.find(args.model, weights=False).folder
    ids = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(args.text.read_text()).ids
    prompts = [ids[end - PROMPT : end] for end in range(PROMPT, len(ids), PROMPT)][:PASSAGES]
    exact = answers(args.model, prompts, "--dtype=float32")
    rows = [
        report.show(difference(flag, answers(args.model, prompts, flag), exact))
        for flag in ("--kv-wire-dtype=auto", "--kv-wire-dtype=int8")
    ]
    report.save("wire_int8", rows)


if __name__ == "__main__":
    main()
