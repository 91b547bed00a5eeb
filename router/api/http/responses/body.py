"""A request of the Responses API, as a chat."""

import json
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

from pydantic import Field, field_validator

from router.api.http.base import unsupported
from router.api.http.base.bodies import Body
from router.api.http.responses.tools import (
    ClientTool,
    client_tools,
    flat_name,
    refuse_required_hosted_tool,
)
from router.errors import InvalidRequest
from router.model.chat.fitting import join_runs
from router.requests.chat import Chat
from router.requests.history import Part, joined_text, newest_turn, note_for, picture_in
from router.requests.options import TokenLimit
from router.requests.request import Prompt
from router.requests.schema import FailFastList, Json, Schema
from router.requests.structured import ResponseFormat

# One of these that lacks a field is the client's mistake, wherever it stands.
_KNOWN_ITEMS = (
    "message",
    "function_call",
    "function_call_output",
    "custom_tool_call",
    "custom_tool_call_output",
)


class Text(Schema):
    format: ResponseFormat = ResponseFormat()


class Reasoning(Schema):
    effort: str | None = None


class ResponsesBody(Body):
    unsupported_fields = unsupported.RESPONSES

    input: FailFastList[Json]
    instructions: str | None = None
    max_tokens: TokenLimit | None = Field(None, validation_alias="max_output_tokens")
    tools: FailFastList[Json] = Field([])
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    text: Text = Text()
    reasoning: Reasoning = Reasoning()
    metadata: Json = Field({})
    chat_template_kwargs: Json = Field({})

    @field_validator("input", mode="before", json_schema_input_type=str | list[Json])
    @classmethod
    def _text_is_one_message(cls, items: Any) -> Any:
        return [{"role": "user", "content": items}] if isinstance(items, str) else items

    def answer_format(self) -> ResponseFormat:
        return self.text.format

    @cached_property
    def offered(self) -> dict[str, ClientTool]:
        """The client's tools, by the name that the model calls."""
        tools: list[object] = [*self.tools]
        for item in self.input:
            match item:
                case {"type": "additional_tools" | "tool_search_output", "tools": list(more)}:
                    tools += more
        return {tool.name: tool for tool in client_tools(tools)}

    def to_prompts(self) -> Sequence[Prompt]:
        refuse_required_hosted_tool(self.tools, self.tool_choice)
        fields = {
            # One turn of the assistant is several items, and templates want one system message.
            "messages": join_runs(list(self._messages()), "assistant", "system"),
            "tools": [{"function": tool.as_function()} for tool in self.offered.values()],
            "tool_choice": _tool_choice(self.tool_choice),
            "parallel_tool_calls": self.parallel_tool_calls,
            "reasoning_effort": self.reasoning.effort,
            "chat_template_kwargs": self.chat_template_kwargs,
        }
        return [Chat.parse(fields)]

    def _messages(self) -> Iterator[Json]:
        if self.instructions:
            yield {"role": "system", "content": self.instructions}
        newest = newest_turn(self.input)
        for index, item in enumerate(self.input):
            param = f"input.{index}"
            try:
                if message := _message(item, param, is_newest=index == newest):
                    yield message
            except ValueError as error:
                raise InvalidRequest(f"{param}: {error}.", param=param) from error


def _tool_choice(choice: str | Json) -> str | Json:
    match choice:
        case {"type": "allowed_tools", "tools": list(tools)} if isinstance(choice, dict):
            functions = [{"function": {"name": tool.name}} for tool in client_tools(tools)]
            return {"allowed_tools": {"mode": choice.get("mode"), "tools": functions}}
        case {"name": _} if isinstance(choice, dict):
            return {"function": {"name": flat_name(choice)}}
    return choice


def _message(item: Json, param: str, *, is_newest: bool) -> Json | None:
    """Returns an item as a chat message, or None if it has nothing for the model to read."""
    match {"type": "message"} | {name: value for name, value in item.items() if value is not None}:
        case {"type": "message", "role": str(role), "content": content}:
            return _turn(role, _parts(content, param, refuses=is_newest and role == "user"))
        case {"type": "reasoning"}:
            thoughts = item.get("content") or item.get("summary") or ""
            return {"role": "assistant", "reasoning": joined_text(_parts(thoughts, param))}
        case {"type": "function_call", "call_id": str()}:
            return _call(item, item.get("arguments"))
        case {"type": "custom_tool_call", "call_id": str(), "input": str(text)}:
            return _call(item, {"input": text})
        case {
            "type": "function_call_output" | "custom_tool_call_output",
            "call_id": str(call_id),
            "output": output,
        }:
            return {"role": "tool", "tool_call_id": call_id, "content": _parts(output, param)}
        case {"type": "compaction"}:  # only its provider can decrypt it
            return {"role": "user", "content": "[Left out: the earlier part of this chat.]"}
        case {"type": str(kind)} if kind not in _KNOWN_ITEMS:
            if not is_newest or kind.endswith(("_call", "_output", "_tools")):
                return _foreign_message(item, kind, param)
    raise ValueError(
        "An item should be a whole message, reasoning, or a tool's call or output, "
        f"and this one is {str(item.get('type', 'message'))[:50]!r}"
    )


def _turn(role: str, parts: list[Part]) -> Json:
    """Returns a message. One of the assistant or the system is a text, to join its neighbours."""
    if role == "assistant":
        return {"role": role, "content": joined_text(parts)}
    if role not in ("system", "developer"):
        return {"role": role, "content": parts}
    if all(isinstance(part, str) for part in parts):
        return {"role": "system", "content": joined_text(parts)}
    return {"role": "developer", "content": parts}  # with a picture, it stays apart


def _foreign_message(item: Json, kind: str, param: str) -> Json | None:
    """Keeps what the model can use of another provider's item, such as a shell call."""
    match item:
        case {"call_id": str()} if kind.endswith("_call"):
            arguments = item.get("action") or item.get("operation") or item.get("arguments")
            return _call(item | {"name": kind.removesuffix("_call")}, arguments)
        case {"call_id": str(call_id)} if kind.endswith("_output"):
            return {
                "role": "tool",
                "tool_call_id": call_id,
                "content": _parts(item.get("output") or "", param),
            }
        case {"content": str() | list() as content} | {"output": str() | list() as content}:
            return {"role": "user", "content": _parts(content, param)}
    return None


def _call(item: Json, arguments: object) -> Json:
    function = {"name": flat_name(item), "arguments": arguments}
    return {"role": "assistant", "tool_calls": [{"id": item["call_id"], "function": function}]}


def _parts(content: Any, param: str, *, refuses: bool = False) -> list[Part]:
    """Returns the content's texts and pictures. Any other part is a note, unless it `refuses`."""
    if picture := picture_in(content, param, refusable=refuses):
        return [picture]
    match content:
        case str(text) | {"text": str(text)} | {"refusal": str(text)}:
            return [text]
        case list(items):
            return [part for item in items for part in _parts(item, param, refuses=refuses)]
        case {"type": str(kind)} if not refuses:
            return [note_for(kind)]
        case dict() if not refuses:  # such as a shell's stdout and exit code
            return [json.dumps(content, ensure_ascii=False)]
        case {"type": str(kind)}:
            raise ValueError(f"A part of the type {kind[:50]!r} is incomplete or not supported")
    raise ValueError("Content should be a string or a list of parts")
