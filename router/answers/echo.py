"""A prompt as text again, with the place of each of its tokens."""

from collections.abc import Sequence

from kvrelay.v1.common_pb2 import TokenLogprobs
from router.answers.delta import Echo
from router.answers.detokenizer import Detokenizer
from router.model.tokenizer import Tokenizer
from router.requests.request import ValidRequest


def build_echo(
    tokenizer: Tokenizer, request: ValidRequest, logprobs: Sequence[TokenLogprobs]
) -> Echo:
    """Slow for a long prompt, and safe to call from any thread."""
    given, special = request.prompt_text, tokenizer.special_ids
    detokenizer = Detokenizer(tokenizer, visible_special_ids=special)
    pieces, offsets, at = [], [], 0
    for token_id in request.prompt_token_ids:
        piece = detokenizer.push(token_id)
        if given is not None and token_id in special and not given.startswith(piece, at):
            piece = ""  # the tokenizer added it
        pieces.append(piece)
        offsets.append(at)
        at += len(piece)
    text = "".join(pieces) + detokenizer.flush() if given is None else given
    return Echo(text, request.prompt_token_ids, offsets, logprobs)
