"""One request on a decode node."""

import asyncio
import time
from dataclasses import dataclass, field

from decode_node.scheduler import Sequence
from engine.batch import Draw
from kvrelay.v1 import common_pb2
from kvrelay.v1.decode_pb2 import DecodeRequest, DecodeResponse


@dataclass(eq=False, kw_only=True)
class Stream(Sequence):
    request_id: str
    prompt_length: int
    max_length: int  # of prompt and output
    stop_tokens: frozenset[int]
    draw: Draw
    top_logprobs: int | None
    has_output: bool = False
    # These belong to the event loop.
    loop: asyncio.AbstractEventLoop = field(default_factory=asyncio.get_running_loop)
    reserved: asyncio.Event = field(default_factory=asyncio.Event)
    responses: asyncio.Queue[DecodeResponse] = field(default_factory=asyncio.Queue)

    @classmethod
    def of(cls, request: DecodeRequest, max_model_len: int) -> "Stream":
        tokens = [*request.prompt_token_ids, *request.emitted_token_ids]
        prompt_length, sampling = len(request.prompt_token_ids), request.sampling
        return cls(
            request_id=request.request_id,
            tokens=tokens,
            arrival=time.monotonic() - request.age_seconds,
            remote=request.HasField("prefill") and len(tokens) > 1,
            prompt_length=prompt_length,
            max_length=min(prompt_length + request.max_tokens, max_model_len),
            stop_tokens=frozenset(request.stop_token_ids),
            draw=Draw(sampling.temperature, sampling.top_p, sampling.seed, sampling.choice),
            top_logprobs=request.top_logprobs if request.HasField("top_logprobs") else None,
        )

    def finish_reason(self) -> common_pb2.FinishReason.ValueType:
        """After a new token. Zero while the stream goes on."""
        if self.tokens[-1] in self.stop_tokens:
            return common_pb2.FINISH_REASON_STOP
        if len(self.tokens) >= self.max_length:
            return common_pb2.FINISH_REASON_LENGTH
        return common_pb2.FINISH_REASON_UNSPECIFIED
