"""Log probabilities, for the requests that ask for them."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from engine.sampling.likeliest import likeliest
from kvrelay.v1.common_pb2 import Logprob, TokenLogprobs

_ROWS = 16  # at a time, since each takes a float for every token of the vocabulary


def token_logprobs(
    logits: Tensor, tokens: Sequence[int], alternatives: int
) -> Iterator[TokenLogprobs]:
    """`logits` is [token, vocabulary]."""
    all_chosen = torch.tensor(tokens, device=logits.device)[:, None]
    for start in range(0, len(tokens), _ROWS):
        rows = slice(start, start + _ROWS)
        logprobs, chosen = logits[rows].log_softmax(1), all_chosen[rows]
        values, ids = likeliest(logprobs, min(alternatives, logprobs.shape[1]))
        values, ids = (
            torch.cat([logprobs.gather(1, chosen), values], 1),
            torch.cat([chosen, ids], 1),
        )
        for row in zip(ids.tolist(), values.tolist(), strict=True):
            first, *top = (Logprob(token_id=i, logprob=v) for i, v in zip(*row, strict=True))
            yield TokenLogprobs(chosen=first, top=top)
