"""Log probabilities, for the requests that ask for them."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from engine.sampling.top_k import fast_topk
from kvrelay.v1.common_pb2 import Logprob, TokenLogprobs

_ROWS = 16  # at a time, since each takes a float for every token of the vocabulary


def token_logprobs(
    logits: Tensor, tokens: Sequence[int], alternatives: int
) -> Iterator[TokenLogprobs]:
    """Yields each token's logprob and its likeliest rivals. `logits` is [token, vocabulary]."""
    all_chosen = torch.tensor(tokens, device=logits.device)[:, None]
    for start in range(0, len(tokens), _ROWS):
        rows = slice(start, start + _ROWS)
        logprobs = logits[rows].log_softmax(1)
        chosen = all_chosen[rows]
        values, ids = fast_topk(logprobs, min(alternatives, logprobs.shape[1]))
        values = torch.cat([logprobs.gather(1, chosen), values], 1)
        ids = torch.cat([chosen, ids], 1)
        for row in zip(ids.tolist(), values.tolist(), strict=True):
            first, *top = (Logprob(token_id=i, logprob=v) for i, v in zip(*row, strict=True))
            yield TokenLogprobs(chosen=first, top=top)
