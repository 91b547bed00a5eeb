"""A published model under `kvrelay serve`: against transformers, and on a fact in a long document.

Exits with 1 if float32 disagrees with transformers, or if the fact is not found.
"""

import argparse
import sys
from typing import Any, NamedTuple

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.lib import report
from benchmarks.lib.client import Server, kvrelay_server
from benchmarks.lib.documents import TEXT, ask_about

PROMPT_LENGTHS, NEW_TOKENS, FLOAT32_TOLERANCE = (20, 200, 1100), 16, 0.005
ANSWER = "48213"
FACT = f"\n\nThe access code of the Heron Street warehouse is {ANSWER}.\n\n"
QUESTION = "What is the access code of the Heron Street warehouse?"


class Continuation(NamedTuple):
    prompt: list[int]
    tokens: list[str]
    logprobs: list[float]


def by_transformers(name: str, tokenizer: Any) -> list[Continuation]:
    """Greedy, in float32."""
    model: Any = AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    text, continuations = tokenizer.encode(TEXT[:40_000]), []
    for length in PROMPT_LENGTHS:
        prompt = text[length : 2 * length]
        output = model.generate(
            torch.tensor([prompt]),
            max_new_tokens=NEW_TOKENS,
            do_sample=False,
            eos_token_id=None,
            output_logits=True,
            return_dict_in_generate=True,
        )
        logprobs, ids = torch.cat(output.logits).log_softmax(-1).max(-1)
        tokens = [tokenizer.decode([token]) for token in ids.tolist()]
        continuations.append(Continuation(prompt, tokens, logprobs.tolist()))
    return continuations


def agreement(server: Server, expected: list[Continuation]) -> dict[str, Any]:
    """Each continuation counts up to its first token that differs."""
    errors = []
    for prompt, tokens, logprobs in expected:
        reply = server.complete(prompt, max_tokens=NEW_TOKENS, logprobs=0)
        ours = reply.body["choices"][0]["logprobs"]
        for i, token in enumerate(tokens):
            if ours["tokens"][i] != token:
                break
            errors.append(abs(ours["token_logprobs"][i] - logprobs[i]))
    return {
        "same_tokens": len(errors),
        "of": NEW_TOKENS * len(expected),
        "mean_logprob_error": sum(errors) / max(1, len(errors)),
        "worst_logprob_error": max(errors, default=0.0),
    }


def buried_fact(server: Server, tokenizer: Any, length: int) -> dict[str, Any]:
    text = tokenizer.encode(TEXT[: 10 * length], add_special_tokens=False)[:length]
    document = FACT.join(map(tokenizer.decode, (text[: length // 2], text[length // 2 :])))
    reply = ask_about(server, tokenizer, document, QUESTION)
    answer = reply.body["choices"][0]["text"]
    return {
        "prompt_tokens": reply.body["usage"]["prompt_tokens"],
        "prefill": reply.headers["x-kvrelay-prefill"],
        "answer": answer,
        "found": ANSWER in answer,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=report.GRANITE)
    parser.add_argument("--document-tokens", type=int, default=16_000)
    args = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    expected = by_transformers(args.model, tokenizer)
    with kvrelay_server(args.model, "--disaggregate=always", "--dtype=float32") as server:
        exact = report.show({"dtype": "float32"} | agreement(server, expected))
    with kvrelay_server(args.model, "--disaggregate=always") as server:
        default = report.show({"dtype": "auto"} | agreement(server, expected))
        fact = report.show(buried_fact(server, tokenizer, args.document_tokens))
    report.save("real_model", [exact, default, fact])
    close = exact["worst_logprob_error"] < FLOAT32_TOLERANCE
    sys.exit(not (close and exact["same_tokens"] == exact["of"] and fact["found"]))


if __name__ == "__main__":
    main()
