"""Hides a sentence at each of five depths of a long document, and asks for each.

Any other flags go to `kvrelay serve`. The questions share the document, which is computed once.
Exits with 1 unless every answer is right.
"""

import argparse
import sys
from pathlib import Path
from typing import Any, NamedTuple

from transformers import AutoTokenizer

from benchmarks.lib import report
from benchmarks.lib.client import Server, kvrelay_server
from benchmarks.lib.documents import ask_about


class Needle(NamedTuple):
    depth: float  # the share of the document that comes before it
    subject: str
    answer: str


NEEDLES = (
    Needle(0.1, "the access code of the Heron Street warehouse", "48213"),
    Needle(0.3, "the serial number of the lighthouse telescope", "70956"),
    Needle(0.5, "the winning ticket of the harbour lottery", "31687"),
    Needle(0.7, "the population of the island of Marrowby", "92405"),
    Needle(0.9, "the telephone extension of the night baker", "56174"),
)


def hide_needles(text: str) -> str:
    """Puts each needle in a paragraph of its own, after the line in which its depth falls."""
    length = len(text)
    for needle in reversed(NEEDLES):
        at = int(needle.depth * length)
        at = max(at, text.find("\n", at))
        sentence = f"Remember that {needle.subject} is {needle.answer}."
        text = f"{text[:at]}\n\n{sentence}\n\n{text[at:]}"
    return text


def ask(server: Server, tokenizer: Any, document: str, needle: Needle) -> dict[str, Any]:
    reply = ask_about(server, tokenizer, document, f"What is {needle.subject}?")
    answer = reply.body["choices"][0]["text"]
    return {
        "depth": needle.depth,
        "prompt_tokens": reply.body["usage"]["prompt_tokens"],
        "cached_tokens": reply.cached_tokens,
        "seconds": reply.seconds,
        "answer": answer,
        "found": needle.answer in answer.replace(",", ""),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default=report.GRANITE)
    parser.add_argument("--document-tokens", type=int, default=16_000)
    args, flags = parser.parse_known_args()

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokens = tokenizer.encode(args.text.read_text(), add_special_tokens=False, verbose=False)
    if len(tokens) < args.document_tokens:
        parser.error(f"{args.text} has only {len(tokens):,} tokens")
    document = hide_needles(str(tokenizer.decode(tokens[: args.document_tokens])))
    with kvrelay_server(args.model, "--disaggregate=always", *flags) as server:
        rows = [report.show(ask(server, tokenizer, document, needle)) for needle in NEEDLES]
    report.save("needle", [row | {"flags": flags} for row in rows])
    sys.exit(not all(row["found"] for row in rows))


if __name__ == "__main__":
    main()
