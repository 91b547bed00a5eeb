"""A request as it arrives, and as the rest of the router sees it once validated."""

import hashlib
import json
import time
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

from kvrelay.internal.net.keys import presented_key
from kvrelay.internal.telemetry import traces
from kvrelay.v1.decode_pb2 import Sampling
from kvrelay.v1.prefill_pb2 import PromptPicture
from router.requests.chat import Chat
from router.requests.options import Options

Prompt = str | list[int] | Chat


@dataclass(frozen=True)
class Arrival:
    """A request's id, time and caller. It is made at once, so that even a refusal has an id."""

    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    at: float = field(default_factory=time.monotonic)
    api_key: str = field(default="", repr=False)
    traceparent: str = ""  # the client's, unchecked

    @classmethod
    def with_headers(cls, headers: Mapping[str, str]) -> Self:
        return cls(api_key=presented_key(headers), traceparent=headers.get(traces.HEADER, ""))

    def salt(self, cache_salt: str) -> bytes:
        """Returns the salt of the prefix keys, which keeps clients from timing others' prompts.

        Nodes see only this, never the API key.
        """
        return hashlib.sha256(json.dumps([self.api_key, cache_salt]).encode()).digest()

    @cached_property
    def tenant(self) -> bytes:
        """The digest by which nodes tell keys apart. It is the same on every router."""
        return hashlib.sha256(json.dumps(["tenant", self.api_key, None]).encode()).digest()[:8]

    @property
    def age_seconds(self) -> float:
        return time.monotonic() - self.at

    @property
    def headers(self) -> dict[str, str]:
        return {"x-request-id": self.id}


@dataclass(frozen=True, kw_only=True)
class ValidRequest:
    """One choice for one prompt.

    It is tokenised, fits the context, and has its seed fixed, so any decode node can serve it.
    """

    arrival: Arrival
    options: Options
    prompt_token_ids: Sequence[int]
    fork_points: Sequence[int] = ()  # as in DecodeRequest
    pictures: Sequence[PromptPicture] = ()
    prompt_text: str | None = None  # if it came as plain text, and is whole
    continues_prompt: bool  # a chat's answer is a text of its own
    sampling: Sampling
    max_tokens: int  # at least 1, though options.max_tokens may be 0 and discard it
    stop_token_ids: frozenset[int]
    grammar: str = ""
    salt: bytes = b""
    adapter: str = ""  # the digest of its LoRA adapter

    @property
    def open_ended(self) -> bool:
        """Whether the client set no limit, so that max_tokens is the rest of the context."""
        return self.options.max_tokens is None

    @property
    def top_prompt_logprobs(self) -> int | None:
        """The logprobs to ask for at each prompt position. Only the first choice asks, for all."""
        asks = self.options.echo and not self.sampling.choice
        return self.options.top_logprobs if asks else None
