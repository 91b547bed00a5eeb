"""Turns a decode node's token messages into the text that a client sees."""

from collections.abc import Sequence
from dataclasses import dataclass

from kvrelay.v1.common_pb2 import FINISH_REASON_STOP, FinishReason, TokenLogprobs
from kvrelay.v1.decode_pb2 import Tokens
from router.request import ValidRequest
from router.text.detokenizer import Detokenizer
from router.text.stops import StopScanner
from router.text.tokenizer import Tokenizer


@dataclass(slots=True)
class Delta:
    """A stretch of an answer. Its text can lag its tokens."""

    text: str
    token_ids: Sequence[int]
    offsets: Sequence[int]  # where each token begins in the whole answer, in characters
    logprobs: Sequence[TokenLogprobs]  # one per token, if asked for
    finish_reason: FinishReason.ValueType

    @classmethod
    def join(cls, deltas: Sequence["Delta"]) -> "Delta":
        return cls(
            "".join(delta.text for delta in deltas),
            [token_id for delta in deltas for token_id in delta.token_ids],
            [offset for delta in deltas for offset in delta.offsets],
            [entry for delta in deltas for entry in delta.logprobs],
            deltas[-1].finish_reason,
        )


class Output:
    """One answer. It outlives the decode calls, so a resumed stream has no seam."""

    def __init__(self, tokenizer: Tokenizer, request: ValidRequest) -> None:
        preceding = request.prompt_token_ids if request.continues_prompt else ()
        self._detokenizer = Detokenizer(tokenizer, preceding)
        self._scanner = StopScanner(request.stop_strings)
        self._stop_token_ids = request.stop_token_ids
        self._characters = 0
        self.token_count = 0

    def push(self, tokens: Tokens) -> Delta:
        scanner = self._scanner
        text = ""
        offsets = []
        # Token by token, so that usage ends at a stop string however the node grouped them.
        for token_id in tokens.token_ids:
            piece = "" if token_id in self._stop_token_ids else self._detokenizer.push(token_id)
            offsets.append(self._characters)
            self._characters += len(piece)
            text += scanner.push(piece)
            if scanner.stopped:
                break
        if tokens.finish_reason and not scanner.stopped:
            text += scanner.push(self._detokenizer.flush()) + scanner.flush()
        taken = len(offsets)
        self.token_count += taken
        reason = FINISH_REASON_STOP if scanner.stopped else tokens.finish_reason
        return Delta(text, tokens.token_ids[:taken], offsets, tokens.logprobs[:taken], reason)
