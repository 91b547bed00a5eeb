"""An answer's logprobs in the form that transformers gives them."""

from typing import Any

import torch

from tests.support.models.checkpoints import oracle_logprobs


def dense_logprobs(answer: Any, vocabulary: int) -> torch.Tensor:
    """Returns [tokens, vocabulary], for an answer that lists every token among its top ones."""
    rows = torch.zeros(len(answer.tokens), vocabulary)
    for row, entry in zip(rows, answer.logprobs, strict=True):
        row[[each.token_id for each in entry.top]] = torch.tensor([e.logprob for e in entry.top])
    return rows


def assert_equals_oracle(oracle: Any, answer: Any, prompt: list[int], tolerance: float) -> None:
    """Asserts that an answer has transformers' logprobs for the whole vocabulary."""
    expected = oracle_logprobs(oracle, prompt, answer.tokens)
    ours = dense_logprobs(answer, expected.shape[1])
    torch.testing.assert_close(ours, expected, rtol=0, atol=tolerance)
