"""One request on a decode node."""

import asyncio
import math
import time
from dataclasses import dataclass, field

from decode_node.prompt_scores import PromptScores
from decode_node.scheduling.sequence import Sequence
from engine.graph.batch import SamplingParams
from engine.sampling.editor import Editor
from kvrelay.internal.grammar.compiler import GrammarError
from kvrelay.internal.scheduling.prefix_keys import block_keys
from kvrelay.v1 import common_pb2
from kvrelay.v1.decode_pb2 import DecodeRequest, DecodeResponse


class NotFiniteError(Exception):
    """The model gave this stream logits that are not finite, on a device that is sound."""

    def __str__(self) -> str:
        return "The model's logits for this request are not finite. Serve it in a wider --dtype."


Failure = GrammarError | NotFiniteError
Event = DecodeResponse | Failure


@dataclass(eq=False, kw_only=True)
class Stream(Sequence):
    prompt_length: int
    max_length: int  # of prompt and output
    stop_tokens: frozenset[int]
    draw: SamplingParams
    top_logprobs: int | None
    prompt_scores: PromptScores | None = None  # until they are sent
    editor: Editor | None = None  # None while its logits are drawn from as they are
    cache_salt: bytes  # for the prefill node, which may cache though this one does not
    cached_remotely: int = 0  # leading tokens that the prefill node found in its cache
    admitted_at: float = 0.0
    # Where the time to its first token goes. What is left was spent waiting on this node.
    received_at: float = field(default_factory=time.monotonic)
    served_seconds: float = 0.0  # by its transfer, and by its part in steps
    waited_remotely: float = 0.0  # of those, on the prefill node
    # These belong to the event loop.
    loop: asyncio.AbstractEventLoop = field(default_factory=asyncio.get_running_loop)
    reserved: asyncio.Event = field(default_factory=asyncio.Event)
    responses: asyncio.Queue[Event] = field(default_factory=asyncio.Queue)

    @classmethod
    def of(cls, request: DecodeRequest, max_model_len: int, *, caching: bool) -> "Stream":
        tokens = [*request.prompt_token_ids, *request.emitted_token_ids]
        prompt_length, sampling = len(request.prompt_token_ids), request.sampling
        now = time.monotonic()
        scored = request.HasField("top_prompt_logprobs")
        caching = caching and not scored  # a cached prefix has no logits
        return cls(
            request_id=request.request_id,
            tokens=tokens,
            arrival=now - request.age_seconds,
            priority=request.priority,
            cache_salt=request.cache_salt,
            salt=request.cache_salt if caching else None,
            keys=block_keys(tokens, request.cache_salt) if caching else [],
            resumed=bool(request.emitted_token_ids),
            max_stall=request.max_stall_seconds or math.inf,
            expected_at=now + request.expected_seconds,
            remote=request.HasField("prefill"),
            prompt_length=prompt_length,
            max_length=min(prompt_length + request.max_tokens, max_model_len),
            stop_tokens=frozenset(request.stop_token_ids),
            draw=SamplingParams(
                sampling.temperature, sampling.top_p, sampling.seed, sampling.choice
            ),
            top_logprobs=request.top_logprobs if request.HasField("top_logprobs") else None,
            prompt_scores=PromptScores(request.top_prompt_logprobs) if scored else None,
        )

    def append(self, token: int) -> None:
        """Raises GrammarError if the stream cannot go on."""
        self.tokens.append(token)
        if self.editor and token not in self.stop_tokens:
            self.editor.advance(token)
            if self.editor.idle:
                self.editor = None

    def waited_here(self) -> float:
        """At its first token."""
        return max(time.monotonic() - self.received_at - self.served_seconds, 0)

    def finish_reason(self) -> common_pb2.FinishReason.ValueType:
        """After a new token. Zero while the stream goes on."""
        if self.tokens[-1] in self.stop_tokens or (self.editor and self.editor.ended):
            return common_pb2.FINISH_REASON_STOP
        if len(self.tokens) >= self.max_length:
            return common_pb2.FINISH_REASON_LENGTH
        return common_pb2.FINISH_REASON_UNSPECIFIED
