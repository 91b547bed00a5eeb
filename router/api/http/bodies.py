"""The request bodies of the chat and text completion endpoints, and what all bodies share."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Self

from pydantic import AliasChoices, Field, field_validator, model_validator

from router.api.http import unsupported
from router.errors import InvalidRequest
from router.requests.chat import Chat, thinking_switches
from router.requests.json_body import read_json
from router.requests.options import LogprobCount, Options, TokenLimit
from router.requests.request import Prompt
from router.requests.schema import FailFastList, Json, Schema
from router.requests.structured import ResponseFormat, StructuredOutputs

_Prompts = str | list[int] | list[str] | list[list[int]]


class StreamOptions(Schema):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class Body(Options):
    """What any endpoint that generates takes, with several servers' spellings of formats."""

    unsupported_fields: ClassVar[unsupported.NeutralValues]

    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    response_format: ResponseFormat = ResponseFormat()
    guided_json: Json | str | None = None
    guided_regex: str | None = None
    guided_choice: FailFastList[str] | None = None
    guided_grammar: str | None = None
    guided_whitespace_pattern: str | None = None
    # As llama.cpp and SGLang spell them.
    json_schema: Json | str | None = None
    grammar: str | None = Field(None, validation_alias=AliasChoices("grammar", "ebnf"))
    regex: str | None = None

    @classmethod
    def read(cls, raw: bytes) -> Self:
        fields = read_json(raw)
        unsupported.refuse_unsupported(fields, cls.unsupported_fields)
        body = cls.parse(fields)
        body._merge_formats(fields.get("structured_outputs") or {})
        return body

    def to_prompts(self) -> Sequence[Prompt]:
        raise NotImplementedError

    def answer_format(self) -> ResponseFormat:
        """Returns the format that is asked for in the endpoint's own spelling, if it has one."""
        return ResponseFormat()

    def _merge_formats(self, structured: Json) -> None:
        """Gathers every spelling of a format into `structured_outputs`, and refuses a clash."""
        names = ("json", "regex", "choice", "grammar", "whitespace_pattern")
        guided = {name: getattr(self, f"guided_{name}") for name in names}
        # llama.cpp's clients send an empty one for none.
        bare = {"json": self.json_schema, "grammar": self.grammar, "regex": self.regex}
        bare = {name: value for name, value in bare.items() if value}
        fields: Json = {}
        formats = (self.response_format.as_fields(), self.answer_format().as_fields())
        for spelling in (structured, guided, bare, *formats):
            for name, value in spelling.items():
                if value in (None, False):
                    continue
                fields.setdefault(name, value)
                if fields[name] != value:
                    raise InvalidRequest(f"The request has two values for the format {name}.")
        if fields.keys() & names[:-1]:
            fields.pop("json_object", None)  # clients send it beside the exact format
        if fields:
            self.structured_outputs = StructuredOutputs.parse(fields)


class ChatBody(Body, Chat):
    unsupported_fields = unsupported.CHAT

    max_tokens: TokenLimit | None = Field(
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
    max_tokens: Annotated[int, Field(ge=0, lt=2**32)] | None = 16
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

    @model_validator(mode="after")
    def _check_max_tokens(self) -> Self:
        if self.max_tokens == 0 and not self.echo:
            raise InvalidRequest("max_tokens can be 0 only with echo.", param="max_tokens")
        return self

    def to_prompts(self) -> Sequence[Prompt]:
        return self.prompt
