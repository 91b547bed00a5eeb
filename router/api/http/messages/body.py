"""A request of the Messages API, as a chat."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal

from pydantic import Field, field_validator

from router.api.http.base import unsupported
from router.api.http.base.bodies import Body
from router.errors import InvalidRequest
from router.requests.chat import MAX_MESSAGES, Chat, thinking_switches
from router.requests.history import Part, joined_text, note_for, picture_in
from router.requests.options import Stops
from router.requests.request import Prompt
from router.requests.schema import FailFastList, Json, Schema
from router.requests.structured import ResponseFormat

# It changes on every call, so in the prompt it would defeat the prefix cache.
_BILLING_HEADER = "x-anthropic-billing-header"
_MODES = {"auto": "auto", "none": "none", "any": "required"}


class Turn(Schema):
    role: Literal["user", "assistant", "system"]
    content: FailFastList[Json]

    @field_validator("content", mode="before", json_schema_input_type=str | list[Json])
    @classmethod
    def _text_is_one_block(cls, content: Any) -> Any:
        return [{"type": "text", "text": content}] if isinstance(content, str) else content


class ToolChoice(Schema):
    type: Literal["auto", "none", "any", "tool"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(Schema):
    type: str


class OutputConfig(Schema):
    format: Json | None = None


class MessagesBody(Body):
    unsupported_fields = unsupported.MESSAGES

    messages: FailFastList[Turn] = Field(min_length=1, max_length=MAX_MESSAGES)
    system: str | FailFastList[Json] = ""
    stop: Stops = Field([], validation_alias="stop_sequences")
    tools: FailFastList[Json] = Field([])
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: Json | None = None  # the older place of output_config.format
    chat_template_kwargs: Json = Field({})

    def answer_format(self) -> ResponseFormat:
        format = self.output_config.format or self.output_format or {}
        return ResponseFormat.parse(format)

    def to_prompts(self) -> Sequence[Prompt]:
        choice = self.tool_choice
        thinks = self.thinking is not None and self.thinking.type != "disabled"
        switches = thinking_switches(thinks, self.chat_template_kwargs)
        self._refuse_required_hosted_tool()
        fields = {
            "messages": list(self._messages()),
            # A tool without a schema is one of Anthropic's own, which no other model knows.
            "tools": [
                {"function": tool | {"parameters": tool["input_schema"]}}
                for tool in self._tools()
                if "input_schema" in tool
            ],
            "tool_choice": _MODES.get(choice.type) or {"function": {"name": choice.name}},
            "parallel_tool_calls": not choice.disable_parallel_tool_use,
            "continue_final_message": self.messages[-1].role == "assistant",
            "chat_template_kwargs": switches | self.chat_template_kwargs,
        }
        return [Chat.parse(fields)]

    def _tools(self) -> Iterator[Json]:
        """Yields the request's tools, and then those that a `tool_addition` defines."""
        yield from self.tools
        for turn in self.messages:
            for block in turn.content:
                match block:
                    case {"type": "tool_addition", "tool": {"definition": dict(tool)}}:
                        yield tool

    def _refuse_required_hosted_tool(self) -> None:
        choice = self.tool_choice
        hosted = [tool for tool in self.tools if "input_schema" not in tool]
        if choice.type == "tool":
            hosted = [tool for tool in hosted if tool.get("name") == choice.name]
        elif choice.type != "any" or len(hosted) < len(self.tools):
            return
        if hosted:
            raise unsupported.hosted_tool(hosted[0].get("name"))

    def _messages(self) -> Iterator[Json]:
        spoken = (index for index, turn in enumerate(self.messages) if turn.role != "system")
        newest = max(spoken, default=None)
        param = "system"
        try:
            blocks = [self.system] if isinstance(self.system, str) else self.system
            texts = (joined_text(_parts(block, param)) for block in blocks)
            if system := "\n".join(map(_without_billing, texts)).strip("\n"):
                yield {"role": "system", "content": system}
            for index, turn in enumerate(self.messages):
                param = f"messages.{index}.content"
                refuses = index == newest and turn.role == "user"
                yield from _messages_of(turn, param, refuses=refuses)
        except ValueError as error:
            raise InvalidRequest(f"{param}: {error}.", param=param) from error


def _messages_of(turn: Turn, param: str, *, refuses: bool) -> Iterator[Json]:
    """Yields a turn as chat messages. Each tool result is one of its own, ahead of the rest.

    A block that the model cannot take becomes a note, unless the turn `refuses` it.
    """
    parts: list[Part] = []
    thoughts = []
    calls = []
    results = []
    notices = []
    # A picture beside a result is a tool's doing, and the agent cannot take it back.
    refuses = refuses and not any(block.get("type") == "tool_result" for block in turn.content)
    for block in turn.content:
        match block:
            case {"type": "tool_result", "tool_use_id": str(call_id)}:
                content = _parts(block.get("content") or "", param)
                if block.get("is_error"):
                    content = _as_failure(content)
                results.append({"role": "tool", "tool_call_id": call_id, "content": content})
            case {"type": "tool_use", "id": str(call_id), "name": name, "input": arguments}:
                calls.append({"id": call_id, "function": {"name": name, "arguments": arguments}})
            case {"type": "thinking", "thinking": str(thought)}:
                thoughts.append(thought)
            case {"type": "mid_conv_system", "content": inner}:
                notices.append({"role": "system", "content": _parts(inner, param)})
            case {"type": "redacted_thinking" | "fallback"}:
                pass
            case _:
                parts += _parts(block, param, refuses=refuses)
    yield from results
    if parts or calls or not (results or notices):
        reasoning = "\n".join(thoughts)
        yield {"role": turn.role, "content": parts, "reasoning": reasoning, "tool_calls": calls}
    yield from notices


def _without_billing(text: str) -> str:
    return text.partition("\n")[2] if text.startswith(_BILLING_HEADER) else text


def _as_failure(parts: list[Part]) -> list[Part]:
    if isinstance(parts[0], str):
        return [f"The tool failed: {parts[0]}", *parts[1:]]
    return ["The tool failed:", *parts]


def _parts(content: Any, param: str, *, refuses: bool = False) -> list[Part]:
    """Returns the content's texts and pictures, of which there is at least one."""
    if picture := picture_in(content, param, refusable=refuses):
        return [picture]
    match content:
        case {"type": "document", "source": {"type": "text", "data": str(text)}}:
            return [*_heading(content), text]
        case {"type": "document", "source": {"type": "content", "content": inner}} | {
            "type": "search_result",
            "content": inner,
        }:
            return [*_heading(content), *_parts(inner, param, refuses=refuses)]
        case list(blocks):
            return [p for block in blocks for p in _parts(block, param, refuses=refuses)] or [""]
    return [_text(content, refuses=refuses)]


def _text(block: Any, *, refuses: bool) -> str:
    match block:
        case str(text) | {"type": "text", "text": str(text)}:
            return text
        case {"type": "tool_reference", "tool_name": str(name)}:  # deferred tools are all offered
            return f"You can call {name}."
        case {
            "type": "tool_addition",
            "tool": {"name": str(name)} | {"definition": {"name": str(name)}},
        }:
            return f"You can call {name}."
        case {"type": "tool_removal", "tool": {"name": str(name)}}:
            return f"You can no longer call {name}."
        case {"type": "compaction", "content": str(summary)}:
            return summary
        case {"type": str(kind)} if not refuses:
            return note_for(kind)
        case {"type": str(kind)}:
            raise ValueError(f"A block of the type {kind[:50]!r} is incomplete or not supported")
    raise ValueError("Content should be a string or a list of blocks")


def _heading(block: Json) -> list[str]:
    """Returns a document's or a search result's title, source and context."""
    lines = [block.get(name) for name in ("title", "source", "context")]
    return [line for line in lines if isinstance(line, str)]
