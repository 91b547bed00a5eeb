"""An answer's logprobs in the form that transformers gives them."""

from typing import Any

import torch


def dense_logprobs(answer: Any, vocabulary: int) -> torch.Tensor:
    """Returns [tokens, vocabulary], for an answer that lists every token among its top ones."""
    rows = torch.zeros(len(answer.tokens), vocabulary)
    for row, entry in zip(rows, answer.logprobs, strict=True):
        row[[each.token_id for each in entry.top]] = torch.tensor([e.logprob for e in entry.top])
    return rows
