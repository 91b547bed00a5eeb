"""How far embeddings, scores and rankings are from those of sentence-transformers in float32."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from benchmarks.embeddings.contenders import FLAGS, Client, Peers, Rows, least_cosine
from benchmarks.embeddings.speed import ST
from benchmarks.embeddings.texts import mixed_texts
from benchmarks.lib.client import kvrelay_server
from kvrelay.internal.checkpoint.checkpoint import Checkpoint
from kvrelay.internal.checkpoint.task import task_of

MODELS = [
    "sentence-transformers/all-MiniLM-L6-v2",
    "sentence-transformers/all-mpnet-base-v2",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    "intfloat/e5-small-v2",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
]
_QUERIES = [
    "What happens when a node fails?",
    "How much memory does the cache take?",
    "Wie schnell ist eine Grafikkarte?",
    "tool calls in a chat template",
]
_TOP = 5


def accuracy(
    model: str, precisions: Iterable[str], peers: Peers, count: int
) -> Iterator[dict[str, Any]]:
    """Yields a row for each precision."""
    texts = mixed_texts(model, count).texts
    scores = task_of(Checkpoint.find(model, weights=False)) == "score"
    pairs = [(query, text) for query in _QUERIES for text in texts]
    _, theirs = peers.run(model, ST, "float32", 8, pairs if scores else _QUERIES + texts)
    for precision in precisions:
        with kvrelay_server(model, *FLAGS[precision]) as server:
            client = Client(server)
            if scores:
                ours = np.stack([client.logits(query, texts) for query in _QUERIES])
            else:
                ours = client.embed(_QUERIES + texts)
        yield _differences(ours, theirs.reshape(ours.shape), scores)


def _differences(ours: Rows, theirs: Rows, scores: bool) -> dict[str, Any]:
    """Compares the rows, and how they rank the texts for each query.

    A reranker's cosine is that of a query's logits about their mean, which would hide any error.
    """
    vectors = [each - each.mean(1, keepdims=True) if scores else each for each in (ours, theirs)]
    row = {"1 - least cosine": 1 - least_cosine(*vectors)}
    if not scores:
        ours, theirs = _similarities(ours), _similarities(theirs)
    our_order, their_order = np.argsort(-ours), np.argsort(-theirs)
    same = our_order == their_order
    # How much better sentence-transformers finds a text than one that kvrelay ranks above it.
    in_our_order = np.take_along_axis(theirs, our_order, 1)
    inversions = in_our_order - np.minimum.accumulate(in_our_order, 1)
    return row | {
        "queries": len(_QUERIES),
        "same best": int(same[:, 0].sum()),
        f"same top {_TOP}": int(same[:, :_TOP].all(1).sum()),
        "same whole ranking": int(same.all(1).sum()),
        "widest swapped gap": float(inversions.max()),
        "largest score error": float(np.abs(ours - theirs).max()),
    }


def _similarities(embeddings: Rows) -> Rows:
    """Returns the cosines [query, text]."""
    unit = embeddings / np.linalg.norm(embeddings, axis=1, keepdims=True)
    cosines: Rows = unit[: len(_QUERIES)] @ unit[len(_QUERIES) :].T
    return cosines
