"""What the bodies of all requests that generate share."""

from collections.abc import Sequence
from typing import ClassVar, Self

from pydantic import AliasChoices, Field

from router.api.http.base import unsupported
from router.errors import InvalidRequest
from router.requests.json_body import read_json
from router.requests.options import LOWEST_PRIORITY, Options, TokenLimitOrZero
from router.requests.request import Prompt
from router.requests.schema import FailFastList, Json, Schema
from router.requests.structured import ResponseFormat, StructuredOutputs


class StreamOptions(Schema):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class Body(Options):
    """What any endpoint that generates takes, with several servers' spellings of formats."""

    unsupported_fields: ClassVar[unsupported.NeutralValues]

    max_tokens: TokenLimitOrZero | None = None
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
        if body.max_tokens == 0 and not body.echo and "priority" not in body.model_fields_set:
            body.priority = LOWEST_PRIORITY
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
