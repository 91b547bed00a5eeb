"""A chat as every front gives it, in OpenAI's terms, which are also those of chat templates."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, Literal, Self

from pydantic import ConfigDict, Field, field_validator, model_validator

from kvrelay.internal.pictures.picture import Picture
from router.errors import InvalidRequest
from router.media.sources import PictureSource
from router.requests.history import Part, joined_text, part_text, usable_messages
from router.requests.json_body import read_json
from router.requests.schema import FailFastList, Json, Schema, Unparsed
from router.requests.tools import Tool, ToolUse

MAX_MESSAGES = 10_000
MAX_TOOLS = 1024

_SAME_ROLES = {"developer": "system", "function": "tool"}
# Qwen's templates read the first, and Granite's and DeepSeek's the second.
_THINKING_SWITCHES = ("enable_thinking", "thinking")


class Function(Schema):
    name: str = Field(min_length=1, max_length=256)
    description: str | None = None
    parameters: Json | None = None
    strict: bool = Field(False, exclude=True)  # no template was trained with it


class ToolSpec(Schema):
    type: Literal["function"] = "function"
    function: Function


class AllowedTools(Schema):
    """All tools stay in the prompt, which keeps its cached prefix, and these may be called."""

    mode: Literal["auto", "required"] = "auto"
    tools: FailFastList[ToolSpec] = Field(max_length=MAX_TOOLS)


class FunctionCall(Schema):
    name: str
    arguments: Json = Field({})

    @field_validator("arguments", mode="before", json_schema_input_type=str | Json)
    @classmethod
    def _as_object(cls, arguments: Any) -> Any:
        if isinstance(arguments, str):
            return read_arguments(arguments)
        return arguments if isinstance(arguments, dict) else {"unparsed_arguments": arguments}


class ToolCall(Schema):
    id: str = ""
    type: Literal["function"] = "function"
    function: FunctionCall


class Message(Schema):
    model_config = ConfigDict(extra="allow")  # the template may read `name` and others

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str = ""
    reasoning: str = ""
    reasoning_content: str = ""
    tool_calls: FailFastList[ToolCall] = Field([])
    tool_call_id: str | None = None
    # If it has pictures, its content in order: as it came, and then once they have been checked.
    unread_parts: Unparsed[Sequence[Any]] = Field((), exclude=True)
    parts: Unparsed[Sequence[str | Picture]] = Field((), exclude=True)

    @model_validator(mode="before")
    @classmethod
    def _keep_pictures(cls, fields: Any) -> Any:
        """Sets the last two fields, which no client can."""
        if not isinstance(fields, dict):
            return fields
        content = fields.get("content")
        has_pictures = isinstance(content, list) and PictureSource in map(type, content)
        return fields | {"unread_parts": content if has_pictures else (), "parts": ()}

    @field_validator("role")
    @classmethod
    def _as_templates_name_it(cls, role: str) -> str:
        return _SAME_ROLES.get(role, role)

    @field_validator("content", mode="before", json_schema_input_type=str | list[Json])
    @classmethod
    def _join_parts(cls, content: Any) -> Any:
        return joined_text(map(_as_part, content)) if isinstance(content, list) else content

    def with_pictures(self, pictures: Iterator[Picture]) -> Self:
        """Returns a copy in which each source has become the next of the pictures."""
        parts: list[str | Picture] = []
        for is_text, group in groupby(map(_as_part, self.unread_parts), _is_text):
            run = list(group)
            parts += [joined_text(run)] if is_text else [next(pictures) for _ in run]
        content = "\n".join(part for part in parts if isinstance(part, str))
        return self.model_copy(update={"content": content, "parts": parts, "unread_parts": ()})

    def for_template(self) -> Json:
        """Returns the message as a dict. An empty key is left out, since templates test for it."""
        fields: Json = {"role": self.role, "content": self.content, **(self.model_extra or {})}
        if reasoning := self.reasoning or self.reasoning_content:
            fields |= {"reasoning": reasoning, "reasoning_content": reasoning}
        if self.tool_calls:
            fields["tool_calls"] = [call.model_dump() for call in self.tool_calls]
        if self.tool_call_id is not None:
            fields["tool_call_id"] = self.tool_call_id
        return fields


class Chat(Schema):
    messages: FailFastList[Message] = Field(min_length=1, max_length=MAX_MESSAGES)
    tools: FailFastList[ToolSpec] = Field([], max_length=MAX_TOOLS)
    tool_choice: Literal["auto", "none", "required"] | ToolSpec | AllowedTools = "auto"
    parallel_tool_calls: bool = True
    documents: FailFastList[Json] = Field([])
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    reasoning_effort: str | None = None
    chat_template_kwargs: Json = Field({})

    @field_validator("messages", mode="before")
    @classmethod
    def _mend_history(cls, messages: Any) -> Any:
        is_valid = isinstance(messages, list) and len(messages) <= MAX_MESSAGES
        return usable_messages(messages) if is_valid else messages

    @field_validator("tool_choice", mode="plain", json_schema_input_type=str | ToolSpec)
    @classmethod
    def _mode_or_tool(cls, choice: Any) -> Any:
        match choice:
            case "auto" | "none" | "required":
                return choice
            case {"function": {"name": str(name)}} if 0 < len(name) <= 256:
                return ToolSpec.parse({"function": {"name": name}})
            case {"allowed_tools": dict(allowed)}:
                return AllowedTools.parse(allowed)
        raise ValueError("Input should be auto, none, required, a named function or allowed_tools")

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        choice = self.tool_choice
        mode = choice.mode if isinstance(choice, AllowedTools) else choice
        if mode not in ("auto", "none") and not self.tool_use():
            raise InvalidRequest("tool_choice needs a tool that is in tools.", param="tool_choice")
        asked = self.add_generation_prompt and "add_generation_prompt" in self.model_fields_set
        if self.continue_final_message and asked:
            raise InvalidRequest(
                "continue_final_message and add_generation_prompt cannot both be true.",
                param="continue_final_message",
            )
        return self

    def picture_sources(self) -> list[PictureSource]:
        parts = (part for message in self.messages for part in message.unread_parts)
        return [part for part in parts if isinstance(part, PictureSource)]

    def with_pictures(self, pictures: Sequence[Picture]) -> Self:
        """Returns a copy whose messages have `parts`, given a picture for each source."""
        rest = iter(pictures)
        messages = [m.with_pictures(rest) if m.unread_parts else m for m in self.messages]
        return self.model_copy(update={"messages": messages})

    def tool_use(self) -> ToolUse | None:
        """Returns what the model may call in this answer, or None if it may call nothing."""
        choice = self.tool_choice
        functions = [tool.function for tool in self.tools]
        parallel = self.parallel_tool_calls
        if isinstance(choice, ToolSpec):
            functions = [each for each in functions if each.name == choice.function.name][:1]
            parallel = False
        elif isinstance(choice, AllowedTools):
            names = {tool.function.name for tool in choice.tools}
            functions = [each for each in functions if each.name in names]
            choice = choice.mode
        if choice == "none" or not functions:
            return None
        tools = tuple(Tool(each.name, each.parameters or {}, each.strict) for each in functions)
        narrowed = len(tools) < len(self.tools)
        return ToolUse(tools, required=choice != "auto", parallel=parallel, narrowed=narrowed)

    def template_variables(self) -> Json:
        effort: Json = {}
        if self.reasoning_effort is not None:
            switches = thinking_switches(self.reasoning_effort != "none", self.chat_template_kwargs)
            effort = {"reasoning_effort": self.reasoning_effort, **switches}
        tools = [tool.model_dump(exclude_none=True) for tool in self.tools]
        return {
            "documents": self.documents or None,
            **effort,
            **self.chat_template_kwargs,
            "messages": [message.for_template() for message in self.messages],
            "tools": tools or None,
            "add_generation_prompt": self.add_generation_prompt and not self.continue_final_message,
        }


def thinking_switches(thinks: bool, chat_template_kwargs: Json) -> Json:
    """Returns every template's switch for thinking. One that the client has set rules them all."""
    own = (chat_template_kwargs.get(name) for name in _THINKING_SWITCHES)
    chosen = next((value for value in own if isinstance(value, bool)), thinks)
    return dict.fromkeys(_THINKING_SWITCHES, chosen)


def read_arguments(text: str) -> Json:
    """Reads a past call's arguments. It never fails, since max_tokens may have cut them short."""
    try:
        return read_json(text.strip() or "{}")
    except InvalidRequest:
        return {"unparsed_arguments": text}


def _is_text(part: Part) -> bool:
    return isinstance(part, str)


def _as_part(part: Any) -> Part:
    if isinstance(part, PictureSource):
        return part
    if (text := part_text(part)) is not None:
        return text
    match part:
        case {"type": str(kind)} if kind != "text":
            raise ValueError(f"A part of the type {kind[:50]!r} is incomplete or not supported")
    raise ValueError('A content part should be {"type": "text", "text": "..."}')
