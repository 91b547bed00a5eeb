"""The requests of the chat and text completion endpoints."""

from collections.abc import Sequence
from typing import Any, Self

from pydantic import AliasChoices, Field, field_validator, model_validator

from router.api.http.base import unsupported
from router.api.http.base.bodies import Body
from router.errors import InvalidRequest
from router.requests.chat import Chat, thinking_switches
from router.requests.options import LogprobCount, TokenLimitOrZero
from router.requests.request import Prompt

_Prompts = str | list[int] | list[str] | list[list[int]]


class ChatBody(Body, Chat):
    unsupported_fields = unsupported.CHAT

    max_tokens: TokenLimitOrZero | None = Field(
        None, validation_alias=AliasChoices("max_completion_tokens", "max_tokens")
    )
    logprobs: bool = False

    @model_validator(mode="before")
    @classmethod
    def _find_thinking_switch(cls, fields: Any) -> Any:
        """Takes the switch as OpenRouter, DeepSeek and Qwen's own API spell it."""
        match fields:
            case {"reasoning_effort": str()}:
                return fields
            case {"reasoning": {"effort": str(effort)}}:
                return fields | {"reasoning_effort": effort}
            case {"enable_thinking": bool(thinks)} | {"reasoning": {"enabled": bool(thinks)}}:
                pass
            case {"thinking": {"type": str(kind)}}:
                thinks = kind != "disabled"
            case _:
                return fields
        own = fields.get("chat_template_kwargs") or {}
        if not isinstance(own, dict):
            return fields
        return fields | {"chat_template_kwargs": thinking_switches(thinks, own) | own}

    @model_validator(mode="after")
    def _resolve_logprobs(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequest("top_logprobs needs logprobs to be true.", param="top_logprobs")
        self.top_logprobs = (self.top_logprobs or 0) if self.logprobs else None
        return self

    def to_prompts(self) -> Sequence[Prompt]:
        return [self]


class CompletionBody(Body):
    unsupported_fields = unsupported.COMPLETION

    prompt: list[str | list[int]]
    max_tokens: TokenLimitOrZero | None = 16
    top_logprobs: LogprobCount | None = Field(None, validation_alias="logprobs")

    @field_validator("prompt", mode="plain", json_schema_input_type=_Prompts)
    @classmethod
    def _as_batch(cls, prompt: Any) -> Any:
        is_batch = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
        prompts = prompt if is_batch else [prompt]
        for each in prompts:
            token_ids = isinstance(each, list) and set(map(type, each)) <= {int}
            if not token_ids and not isinstance(each, str):
                raise ValueError("Input should be a string or a list of token ids, or a batch")
        return prompts

    @field_validator("top_logprobs", mode="before")
    @classmethod
    def _false_is_absent(cls, count: Any) -> Any:
        return None if count is False else count

    def to_prompts(self) -> Sequence[Prompt]:
        return self.prompt
