"""A stretch of one choice's answer, which every front turns into its own messages."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from kvrelay.v1.common_pb2 import FINISH_REASON_UNSPECIFIED, FinishReason, TokenLogprobs
from router.model.dialect import CallDelta


@dataclass(frozen=True, slots=True)
class Echo:
    """The prompt, for a client that wants it ahead of the answer."""

    text: str
    token_ids: Sequence[int]
    offsets: Sequence[int]
    logprobs: Sequence[TokenLogprobs]  # if asked for, of each token but the first


@dataclass(slots=True)
class Delta:
    """What is new in one choice. Its text can lag its tokens, since some text is held back."""

    index: int  # of the choice, among all of the request's
    text: str
    token_ids: Sequence[int] = ()
    offsets: Sequence[int] = ()  # where each token begins in all that the model wrote
    logprobs: Sequence[TokenLogprobs] = ()  # one per token, if asked for
    finish_reason: FinishReason.ValueType = FINISH_REASON_UNSPECIFIED
    stop: str | int | None = None  # the client's stop string or token that ended it
    called_tools: bool = False  # here or earlier, and the client's stop has not cut the call
    reasoning: str = ""
    calls: Sequence[CallDelta] = ()
    echo: Echo | None = None  # on the first

    @classmethod
    def join(cls, deltas: Sequence["Delta"]) -> "Delta":
        """Joins a choice's deltas into its whole answer, in which each tool call is whole too."""
        pieces: dict[int, list[CallDelta]] = {}
        for delta in deltas:
            for call in delta.calls:
                pieces.setdefault(call.index, []).append(call)
        return replace(
            deltas[-1],
            text="".join(delta.text for delta in deltas),
            token_ids=[token_id for delta in deltas for token_id in delta.token_ids],
            offsets=[offset for delta in deltas for offset in delta.offsets],
            logprobs=[entry for delta in deltas for entry in delta.logprobs],
            reasoning="".join(delta.reasoning for delta in deltas),
            calls=[
                replace(call[0], arguments="".join(piece.arguments for piece in call))
                for call in pieces.values()
            ],
            echo=deltas[0].echo,
        )
