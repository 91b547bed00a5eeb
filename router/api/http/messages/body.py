"""A request of the Messages API, as a chat."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal

from pydantic import Field, field_validator

from router.api.http.base import unsupported
from router.api.http.base.bodies import Body
from router.errors import InvalidRequest
from router.requests.chat import MAX_MESSAGES, Chat, thinking_switches
from router.requests.history import note_for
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
            texts = map(_text, [self.system] if isinstance(self.system, str) else self.system)
            if system := "\n".join(map(_without_billing, texts)).strip("\n"):
                yield {"role": "system", "content": system}
            for index, turn in enumerate(self.messages):
                param = f"messages.{index}.content"
                yield from _messages_of(turn, refuses=index == newest and turn.role == "user")
        except ValueError as error:
            raise InvalidRequest(f"{param}: {error}.", param=param) from error


def _messages_of(turn: Turn, *, refuses: bool) -> Iterator[Json]:
    """Yields a turn as chat messages. Each tool result is one of its own, ahead of the rest.

    A block that the model cannot take becomes a note, unless the turn `refuses` it.
    """
    texts = []
    thoughts = []
    calls = []
    results = []
    notices = []
    # A picture beside a result is a tool's doing, and the agent cannot take it back.
    refuses = refuses and not any(block.get("type") == "tool_result" for block in turn.content)
    for block in turn.content:
        match block:
            case {"type": "tool_result", "tool_use_id": str(call_id)}:
                content = _text(block.get("content") or "")
                if block.get("is_error"):
                    content = f"The tool failed: {content}"
                results.append({"role": "tool", "tool_call_id": call_id, "content": content})
            case {"type": "tool_use", "id": str(call_id), "name": name, "input": arguments}:
                calls.append({"id": call_id, "function": {"name": name, "arguments": arguments}})
            case {"type": "thinking", "thinking": str(thought)}:
                thoughts.append(thought)
            case {"type": "mid_conv_system", "content": inner}:
                notices.append({"role": "system", "content": _text(inner)})
            case {"type": "redacted_thinking" | "fallback"}:
                pass
            case _:
                texts.append(_text(block, refuses=refuses))
    yield from results
    if texts or calls or not (results or notices):
        content = "\n".join(texts)
        reasoning = "\n".join(thoughts)
        yield {"role": turn.role, "content": content, "reasoning": reasoning, "tool_calls": calls}
    yield from notices


def _without_billing(text: str) -> str:
    return text.partition("\n")[2] if text.startswith(_BILLING_HEADER) else text


def _text(content: Any, *, refuses: bool = False) -> str:
    match content:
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
        case {"type": "document", "source": {"type": "text", "data": str(text)}}:
            return _with_heading(content, text)
        case {"type": "document", "source": {"type": "content", "content": inner}} | {
            "type": "search_result",
            "content": inner,
        }:
            return _with_heading(content, _text(inner, refuses=refuses))
        case list(blocks):
            return "\n".join(_text(block, refuses=refuses) for block in blocks)
        case {"type": str(kind)} if not refuses:
            return note_for(kind)
        case {"type": str(kind)}:
            raise ValueError(f"A block of the type {kind[:50]!r} is incomplete or not supported")
    raise ValueError("Content should be a string or a list of blocks")


def _with_heading(block: Json, text: str) -> str:
    """Puts a document's or a search result's title, source and context ahead of its text."""
    heading = [block.get(name) for name in ("title", "source", "context")]
    return "\n".join([*(line for line in heading if isinstance(line, str)), text])
