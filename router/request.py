"""A request as either front receives it, and as the rest of the router sees it once validated."""

import hashlib
import json
import time
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from kvrelay.internal import traces
from kvrelay.internal.keys import presented_key
from kvrelay.v1.decode_pb2 import Sampling
from router.errors import InvalidRequest

TokenLimit = Annotated[int, Field(ge=1, lt=2**32)]
LogprobCount = Annotated[int, Field(ge=0, le=20)]
_ShortText = Annotated[str, Field(max_length=1024)]


class Schema(BaseModel):
    """Client input. Null means absent, and an unknown field is ignored."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    @classmethod
    def parse(cls, fields: dict[str, Any]) -> Self:
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            first = error.errors()[0]
            param = ".".join(map(str, first["loc"]))
            reason = first["msg"].removeprefix("Value error, ")
            raise InvalidRequest(f"{param}: {reason}.", param=param) from error

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            raise ValueError("Input should be an object")
        return {name: value for name, value in fields.items() if value is not None}


class Options(Schema):
    """What every front lets a client choose."""

    model: str = ""  # empty means the served one
    max_tokens: TokenLimit | None = None
    temperature: float = Field(1.0, ge=0, le=100)
    top_p: float = Field(1.0, ge=0, le=1)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: list[_ShortText] = Field([], max_length=256)  # each is searched for at every token
    ignore_eos: bool = False
    top_logprobs: LogprobCount | None = None  # None asks for no logprobs at all
    priority: int = Field(0, ge=-(2**31), lt=2**31)
    cache_salt: _ShortText = ""

    @field_validator("stop", mode="before")
    @classmethod
    def _one_or_many(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop


@dataclass(frozen=True)
class Chat:
    """Messages in the form that chat templates take."""

    messages: list[dict[str, Any]]


Prompt = str | list[int] | Chat


@dataclass(frozen=True)
class Arrival:
    """Made as soon as a request comes in, so that even a refusal has an id."""

    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    at: float = field(default_factory=time.monotonic)
    api_key: str = field(default="", repr=False)
    traceparent: str = ""  # the client's, unchecked

    @classmethod
    def with_headers(cls, headers: Mapping[str, str]) -> Self:
        return cls(api_key=presented_key(headers), traceparent=headers.get(traces.HEADER, ""))

    def salt(self, cache_salt: str) -> bytes:
        """Keeps clients from timing each other's prompts. Nodes see only this, never the key."""
        return hashlib.sha256(json.dumps([self.api_key, cache_salt]).encode()).digest()

    @property
    def age_seconds(self) -> float:
        return time.monotonic() - self.at

    @property
    def headers(self) -> dict[str, str]:
        return {"x-request-id": self.id}


@dataclass(frozen=True, kw_only=True)
class ValidRequest:
    """Tokenised, within the context, and with its seed fixed: any decode node can serve it."""

    arrival: Arrival
    prompt_token_ids: Sequence[int]
    continues_prompt: bool  # a chat's answer is a text of its own
    sampling: Sampling
    max_tokens: int
    open_ended: bool  # the client set no limit, so max_tokens is the rest of the context
    stop_token_ids: frozenset[int]
    stop_strings: tuple[str, ...]
    top_logprobs: int | None
    priority: int
    salt: bytes
