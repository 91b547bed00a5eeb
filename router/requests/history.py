"""Makes a chat's odd items usable. Clients resend them at every turn, so a refusal ends the run.

Only the newest turn's items may be refused, since its user can still change them.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from router.media.sources import PictureSource, picture_url
from router.requests.schema import Json

Part = str | PictureSource  # of a message's content

_INSTRUCTING_ROLES = ("system", "developer")


def newest_turn(items: Sequence[Any]) -> int | None:
    """Returns the index of the last item that is not a system message."""
    for index in reversed(range(len(items))):
        if not isinstance(items[index], dict) or items[index].get("role") not in _INSTRUCTING_ROLES:
            return index
    return None


def note_for(kind: str) -> str:
    """Returns what the model reads in place of content that it cannot take."""
    return f"[Left out: content of the type {kind[:50]}.]"


def part_text(part: Any) -> str | None:
    """Returns a content part's text, or None if it is no text part."""
    match part:
        case str(text) | {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": "text" | "input_text" | "output_text", "text": str(text)}:
            return text
    return None


def picture_in(part: Any, param: str, *, refusable: bool) -> PictureSource | None:
    """Returns a content part's picture, or None if it has none."""
    url = picture_url(part)
    return None if url is None else PictureSource(url, part["type"], param, refusable)


def joined_text(parts: Iterable[Part]) -> str:
    """Returns the parts as a model that takes no pictures reads them."""
    return "\n".join(each if isinstance(each, str) else note_for(each.kind) for each in parts)


def usable_messages(messages: list[Any]) -> list[Any]:
    """Returns OpenAI's chat messages with notes for odd parts, and older spellings made current."""
    newest = newest_turn(messages)
    return [
        _usable(message, index, is_newest=index == newest) if isinstance(message, dict) else message
        for index, message in enumerate(messages)
    ]


def _usable(message: Json, index: int, *, is_newest: bool) -> Json:
    changes: Json = {}
    content = message.get("content")
    if isinstance(content, list):
        param = f"messages.{index}.content"
        refuses = is_newest and message.get("role") == "user"
        parts = [picture_in(part, param, refusable=refuses) or part for part in content]
        changes["content"] = parts if refuses else list(map(_part_or_note, parts))
    elif not content and isinstance(message.get("refusal"), str):
        changes["content"] = message["refusal"]
    if isinstance(calls := message.get("tool_calls"), list) and calls:
        changes["tool_calls"] = list(map(_as_function_call, calls))
    elif isinstance(call := message.get("function_call"), dict) and call.get("name"):
        changes["tool_calls"] = [{"function": call}]
    return message | changes if changes else message


def _part_or_note(part: Any) -> Any:
    match part:
        case {"type": str(kind)} if part_text(part) is None:
            text = part.get("text")
            return text if isinstance(text, str) else note_for(kind)
    return part


def _as_function_call(call: Any) -> Any:
    match call:
        case {"type": "custom", "custom": {"name": name, "input": text}}:
            return {"id": call.get("id"), "function": {"name": name, "arguments": {"input": text}}}
    return call
