"""One request on a decode node, and the mailbox through which its call hears of it."""

import asyncio
import math
import time
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from decode_node.scheduling.sequence import Sequence, Transfer
from decode_node.step.prompt_logprobs import PromptLogprobs
from engine.graph.batch import BASE_MODEL, SamplingParams
from engine.sampling.processor import LogitsProcessor
from kvrelay.internal.grammar.compiler import GrammarError
from kvrelay.internal.scheduling.pictures import rope_shift
from kvrelay.internal.scheduling.prefix_keys import block_keys, prefix_salt
from kvrelay.v1 import common_pb2
from kvrelay.v1.decode_pb2 import DecodeRequest, DecodeResponse


class NotFiniteError(Exception):
    """The model gave this stream logits that are not finite, on a device that is sound."""

    def __str__(self) -> str:
        return "The model's logits for this request are not finite. Serve it in a wider --dtype."


class StagingTooSmallError(Exception):
    """A GPU node's host pages cannot hold a prompt's KV up to the end of its pictures."""

    def __str__(self) -> str:
        return "The KV of the prompt's pictures is more than --kv-staging-bytes holds. Raise it."


Failure = GrammarError | NotFiniteError | StagingTooSmallError
# What a call is told: a response to send, an error to end with, or KV to fetch.
Event = DecodeResponse | Failure | Transfer


class TransferResult(NamedTuple):
    """What a call hands back when its transfer has committed."""

    seconds: float = 0.0
    waited_seconds: float = 0.0  # of those, on the prefill node
    cached_tokens: int = 0  # that the prefill node found in its cache
    foreign: bool = False  # the KV is of another precision than this node's


class Mailbox:
    """A queue of events that belongs to the event loop. The Outbox fills it from its thread."""

    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self.events: asyncio.Queue[Event] = asyncio.Queue()


@dataclass(eq=False, kw_only=True)
class Stream(Sequence):
    """Once it is submitted only the compute thread touches it. Its call keeps it as a handle."""

    mailbox: Mailbox
    prompt_length: int
    sampling: SamplingParams
    top_logprobs: int | None
    adapter: int = BASE_MODEL  # the number of its LoRA adapter
    rope_shift: int = 0  # of its positions after its pictures
    prompt_logprobs: PromptLogprobs | None = None  # until they are sent
    processor: LogitsProcessor | None = None  # None while its logits are sampled as they are
    transfer_result: TransferResult = field(default_factory=TransferResult)
    admitted_at: float = 0.0
    received_at: float = field(default_factory=time.monotonic)
    step_seconds: float = 0.0  # its part of the time of the steps that it has run in
    num_loaded: int = 0  # of its cached tokens, those that were loaded from the store for it
    load_seconds: float = 0.0

    @classmethod
    def of(
        cls, request: DecodeRequest, mailbox: Mailbox, max_model_len: int, *, caching: bool
    ) -> Self:
        tokens = [*request.prompt_token_ids, *request.emitted_token_ids]
        prompt_length = len(request.prompt_token_ids)
        given = request.sampling
        now = time.monotonic()
        scored = request.HasField("top_prompt_logprobs")
        caching = caching and not scored  # a cached prefix has no logits
        salt = prefix_salt(request.cache_salt, request.adapter)
        return cls(
            request_id=request.request_id,
            tokens=tokens,
            max_length=min(prompt_length + request.max_tokens, max_model_len),
            stop_tokens=frozenset(request.stop_token_ids),
            arrival=now - request.age_seconds,
            priority=request.priority,
            tenant=request.tenant,
            salt=salt if caching else None,
            keys=block_keys(tokens, salt, pictures=request.pictures) if caching else [],
            resumed=bool(request.emitted_token_ids),
            max_stall=request.max_stall_seconds or math.inf,
            expected_at=now + request.expected_seconds,
            remote=request.HasField("prefill"),
            fork_points=list(request.fork_points),
            pictures=request.pictures,
            rope_shift=rope_shift(request.pictures),
            mailbox=mailbox,
            prompt_length=prompt_length,
            sampling=SamplingParams(given.temperature, given.top_p, given.seed, given.choice),
            top_logprobs=request.top_logprobs if request.HasField("top_logprobs") else None,
            prompt_logprobs=PromptLogprobs(request.top_prompt_logprobs) if scored else None,
        )

    def append(self, token: int) -> None:
        """Adds a sampled token. Raises GrammarError if the stream cannot go on."""
        self.tokens.append(token)
        if self.processor and token not in self.stop_tokens:
            self.processor.advance(token)
            if self.processor.idle:
                self.processor = None

    def waited_here(self) -> float:
        """Returns the time since it came that went neither on its transfer nor on its steps."""
        served = self.load_seconds + self.transfer_result.seconds + self.step_seconds
        return max(time.monotonic() - self.received_at - served, 0)

    def finish_reason(self) -> common_pb2.FinishReason.ValueType:
        """Says why the newest token ends the stream, or returns zero if it does not."""
        if self.tokens[-1] in self.stop_tokens or (self.processor and self.processor.ended):
            return common_pb2.FINISH_REASON_STOP
        if len(self.tokens) >= self.max_length:
            return common_pb2.FINISH_REASON_LENGTH
        return common_pb2.FINISH_REASON_UNSPECIFIED
