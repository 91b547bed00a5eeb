"""Answers a question from your documents: ingest, retrieve, rerank and answer, all through one URL.

    kvrelay serve HuggingFaceTB/SmolLM2-1.7B-Instruct \
        sentence-transformers/all-MiniLM-L6-v2 cross-encoder/ms-marco-MiniLM-L6-v2
    pip install openai numpy pypdf
    python examples/rag.py "What does a ferry ticket cost?" examples/documents
"""

import argparse
import codecs
import os
import sys
import textwrap
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from openai import APIError, OpenAI
from pypdf import PdfReader

PASSAGE_CHARACTERS = 600
BATCH = 256  # passages in a request
RETRIEVED = 20  # by their embeddings
KEPT = 3  # by the reranker
ANY_MODEL = ""  # kvrelay then takes the first model that can do the job
TRUNCATE = {"truncate_prompt_tokens": -1}  # a passage of code or numbers can have many tokens


class Passage(NamedTuple):
    path: Path
    text: str


def find_files(paths: list[Path]) -> Iterator[Path]:
    """Yields the files, and all in the folders that are not hidden."""
    for path in paths:
        if path.is_dir():
            yield from find_files(sorted(path.glob("[!.]*")))
        else:
            yield path


def read_text(path: Path, encoding: str | None) -> str:
    data = path.read_bytes()
    if data.startswith(b"%PDF-"):
        return "\n\n".join(page.extract_text() for page in PdfReader(path).pages)
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_wide else "utf-8-sig")
    except UnicodeDecodeError:
        if not encoding:
            raise ValueError("it is not Unicode. If it is text, give its --encoding") from None
        text = data.decode(encoding)
    if "\0" in text:
        raise ValueError("it is not text")
    return "\n".join(line.strip() for line in text.splitlines())


def read_passages(paths: Iterable[Path], encoding: str | None) -> list[Passage]:
    passages = []
    for path in paths:
        try:
            paragraphs = read_text(path, encoding).split("\n\n")
        except Exception as error:  # a damaged PDF can raise any kind
            print(f"Skipped {path}: {error}", file=sys.stderr)
            continue
        texts = [text for each in paragraphs for text in textwrap.wrap(each, PASSAGE_CHARACTERS)]
        if not texts:
            print(f"Skipped {path}: it has no text", file=sys.stderr)
        passages += [Passage(path, text) for text in texts]
    return passages


def embed(client: OpenAI, texts: list[str]) -> np.ndarray:
    """Returns a vector of length 1 for each text."""
    vectors = []
    for start in range(0, len(texts), BATCH):
        batch = texts[start : start + BATCH]
        reply = client.embeddings.create(model=ANY_MODEL, input=batch, extra_body=TRUNCATE)
        vectors += [each.embedding for each in reply.data]
    return np.array(vectors) / np.linalg.norm(vectors, axis=1, keepdims=True)


def retrieve(client: OpenAI, question: str, passages: list[Passage]) -> list[Passage]:
    index = embed(client, [passage.text for passage in passages])
    similarities = index @ embed(client, [question])[0]
    return [passages[each] for each in np.argsort(-similarities)[:RETRIEVED]]


def rerank(client: OpenAI, question: str, passages: list[Passage]) -> list[Passage]:
    # OpenAI has no such route, so its client has no method for it.
    body = {"query": question, "documents": [each.text for each in passages], "top_n": KEPT}
    reply = client.post("/rerank", body=body | TRUNCATE, cast_to=object)
    return [passages[result["index"]] for result in reply["results"]]


def answer(client: OpenAI, question: str, passages: list[Passage]) -> None:
    context = "\n\n".join(passage.text for passage in passages)
    prompt = f"{context}\n\nAnswer briefly, from the text above alone. {question}"
    for chunk in client.chat.completions.create(
        model=ANY_MODEL,
        messages=[{"role": "user", "content": prompt}],
        temperature=0,
        max_tokens=200,
        stream=True,
    ):
        print(chunk.choices[0].delta.content or "", end="", flush=True)
    print()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("question")
    parser.add_argument("files", type=Path, nargs="+", help="text files, PDFs or folders of them")
    parser.add_argument("--url", default=os.getenv("KVRELAY_URL") or "http://localhost:8000")
    parser.add_argument("--encoding", help="of text that is not Unicode, such as cp1251")
    args = parser.parse_args()
    sys.stdout.reconfigure(errors="replace")  # a locale may lack a character of an answer

    url = args.url.rstrip("/").removesuffix("/v1")
    client = OpenAI(base_url=f"{url}/v1", api_key=os.getenv("KVRELAY_API_KEY") or "none")
    passages = read_passages(find_files(args.files), args.encoding)
    if not passages:
        parser.error("the files have no text")
    best = rerank(client, args.question, retrieve(client, args.question, passages))
    for passage in best:
        print(f"{passage.path}: {textwrap.shorten(passage.text, 100)}")
    print()
    answer(client, args.question, best)


if __name__ == "__main__":
    try:
        main()
    except APIError as error:
        sys.exit(f"{error.request.url}: {error.message}")
