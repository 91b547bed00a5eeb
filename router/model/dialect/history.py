"""Fits a chat's past tool calls to templates that would refuse them or leave them out."""

from typing import Any

from router.model.dialect import call_ids
from router.model.dialect.formats.format import ToolFormat
from router.model.dialect.json_text import decode
from router.model.dialect.reasoning import ReasoningStyle

Message = dict[str, Any]

_ONE_CALL_ONLY = "only supports single tool-calls"  # as Llama 3's template refuses more


def adapt(message: Message, tool_format: ToolFormat, template: str) -> Message:
    if tool_format.short_ids:
        message = _with_short_ids(message)
    past_calls = message.get("tool_calls")
    if not past_calls or not tool_format.write:
        return message
    if "tool_calls" in template and (len(past_calls) == 1 or _ONE_CALL_ONLY not in template):
        return message
    text = tool_format.write([_name_and_arguments(call["function"]) for call in past_calls])
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": (message.get("content") or "") + text}


def with_thought_in_content(message: Message, style: ReasoningStyle) -> Message:
    if not (thought := message.get("reasoning")):
        return message
    marked = f"{style.openers[0]}{thought}{style.closers[0]}"
    return message | {"content": marked + (message.get("content") or "")}


def _with_short_ids(message: Message) -> Message:
    if "tool_call_id" in message:
        return message | {"tool_call_id": call_ids.shorten(message["tool_call_id"] or "")}
    if past_calls := message.get("tool_calls"):
        short = [call | {"id": call_ids.shorten(call.get("id") or "")} for call in past_calls]
        return message | {"tool_calls": short}
    return message


def _name_and_arguments(function: dict[str, Any]) -> tuple[str, Any]:
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str) and isinstance(decoded := decode(arguments), dict):
        arguments = decoded
    return function["name"], arguments
