"""The request bodies of the OpenAI endpoints."""

from typing import Any, ClassVar, Literal, Self

from pydantic import AliasChoices, ConfigDict, Field, field_validator, model_validator

from router.errors import InvalidRequest
from router.http_api import unbuilt
from router.http_api.json_body import read_json
from router.request import Chat, LogprobCount, Options, Prompt, Schema, TokenLimit

MAX_MESSAGES = 10_000


class StreamOptions(Schema):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class Body(Options):
    unbuilt_fields: ClassVar[unbuilt.NeutralValues]

    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @classmethod
    def read(cls, raw: bytes) -> Self:
        fields = read_json(raw)
        unbuilt.refuse_unbuilt(fields, cls.unbuilt_fields)
        return cls.parse(fields)

    def to_prompt(self) -> Prompt:
        raise NotImplementedError


class Message(Schema):
    model_config = ConfigDict(extra="allow")  # the template may read `name` and others

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str = ""

    @field_validator("role")
    @classmethod
    def _developer_is_system(cls, role: str) -> str:
        return "system" if role == "developer" else role

    @field_validator("content", mode="before")
    @classmethod
    def _join_parts(cls, content: Any) -> Any:
        return "\n".join(map(_part_text, content)) if isinstance(content, list) else content


class ChatBody(Body):
    unbuilt_fields = unbuilt.CHAT

    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES)
    max_tokens: TokenLimit | None = Field(
        None, validation_alias=AliasChoices("max_completion_tokens", "max_tokens")
    )
    logprobs: bool = False

    @model_validator(mode="after")
    def _settle_logprobs(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequest("top_logprobs needs logprobs to be true.", param="top_logprobs")
        self.top_logprobs = (self.top_logprobs or 0) if self.logprobs else None
        return self

    def to_prompt(self) -> Prompt:
        return Chat(
            [{"role": m.role, "content": m.content, **(m.model_extra or {})} for m in self.messages]
        )


class CompletionBody(Body):
    unbuilt_fields = unbuilt.COMPLETION

    prompt: str | list[int]
    max_tokens: TokenLimit | None = 16
    top_logprobs: LogprobCount | None = Field(None, validation_alias="logprobs")

    @field_validator("prompt", mode="plain")
    @classmethod
    def _one_prompt(cls, prompt: Any) -> Any:
        if isinstance(prompt, list) and prompt and all(isinstance(p, str | list) for p in prompt):
            if len(prompt) > 1:
                raise ValueError("Batched prompts are not supported. Send a request for each")
            prompt = prompt[0]
        token_ids = isinstance(prompt, list) and set(map(type, prompt)) <= {int}
        if not token_ids and not isinstance(prompt, str):
            raise ValueError("Input should be a string or a list of token ids")
        return prompt

    @field_validator("top_logprobs", mode="before")
    @classmethod
    def _false_is_absent(cls, count: Any) -> Any:
        return None if count is False else count

    def to_prompt(self) -> Prompt:
        return self.prompt


def _part_text(part: Any) -> str:
    match part:
        case {"type": "text", "text": str(text)}:
            return text
        case {"type": str(kind)} if kind != "text":
            raise ValueError(f"Only text parts are supported, and this one is {kind[:50]!r}")
    raise ValueError('A content part should be {"type": "text", "text": "..."}')
