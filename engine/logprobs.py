"""Log probabilities, for the requests that ask for them."""

from torch import Tensor

from kvrelay.v1.common_pb2 import Logprob, TokenLogprobs


def token_logprobs(logits: Tensor, token: int, alternatives: int) -> TokenLogprobs:
    """`logits` is [vocabulary]."""
    logprobs = logits.log_softmax(0)
    values, ids = logprobs.topk(min(alternatives, len(logprobs)))
    top = zip(ids.tolist(), values.tolist(), strict=True)
    return TokenLogprobs(
        chosen=Logprob(token_id=token, logprob=float(logprobs[token])),
        top=[Logprob(token_id=id, logprob=value) for id, value in top],
    )
