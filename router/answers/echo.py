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
    """Detokenises the prompt. It is slow for a long one, and safe to call from any thread."""
    original = request.prompt_text
    detokenizer = Detokenizer(tokenizer, visible_special_ids=tokenizer.special_ids)
    pieces = []
    offsets = []
    offset = 0
    for token_id in request.prompt_token_ids:
        piece = detokenizer.push(token_id)
        is_special = token_id in tokenizer.special_ids
        if is_special and original is not None and not original.startswith(piece, offset):
            piece = ""  # the tokenizer added it
        pieces.append(piece)
        offsets.append(offset)
        offset += len(piece)
    text = "".join(pieces) + detokenizer.flush() if original is None else original
    return Echo(text, request.prompt_token_ids, offsets, logprobs)
