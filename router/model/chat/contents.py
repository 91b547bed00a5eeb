"""Finds out which of a chat's texts a template leaves out.

Each text gets a numbered mark, the template renders that copy, and one scan collects the marks.
A search for the texts themselves would miss one that the template escapes, and would find a short
one anywhere.
"""

import re
import secrets
from enum import Enum

from router.requests.schema import Json

_STEM = f"m{secrets.token_hex(6)}x"  # letters and digits, which no template escapes
_MARK = re.compile(rf"{_STEM}(\d+)x")


class Content(Enum):
    """A kind of text that a chat carries. The value names it in an error."""

    SYSTEM = "a system message"
    USER = "a user's message"
    ANSWER = "an assistant's message"
    BESIDE_CALL = "the text beside a tool call"
    CALL = "a tool call"
    RESULT = "a tool's result"
    TOOL = "a tool"
    DOCUMENT = "a document"


_BY_ROLE = {
    "system": Content.SYSTEM,
    "user": Content.USER,
    "assistant": Content.ANSWER,
}


class MarkedChat:
    """A copy of a template's variables, with a mark on every text that must reach the prompt.

    Past reasoning has none, since templates drop it by design.
    """

    def __init__(self, variables: Json) -> None:
        self._kinds: list[Content] = []  # by the mark's number
        self.variables = variables | {"messages": list(map(self._message, variables["messages"]))}
        if tools := variables.get("tools"):
            self.variables["tools"] = [self._named(tool, Content.TOOL) for tool in tools]
        if isinstance(documents := variables.get("documents"), list):
            self.variables["documents"] = list(map(self._document, documents))

    def missing_from(self, prompt: str) -> set[Content]:
        """Returns the kinds of which the copy's prompt lacks a text."""
        found = set(map(int, _MARK.findall(prompt)))
        return {kind for number, kind in enumerate(self._kinds) if number not in found}

    def _mark(self, kind: Content) -> str:
        self._kinds.append(kind)
        return f"{_STEM}{len(self._kinds) - 1}x"

    def _message(self, message: Json) -> Json:
        marked = dict(message)
        kind = _BY_ROLE.get(message["role"], Content.RESULT)
        if calls := message.get("tool_calls"):
            marked["tool_calls"] = [self._named(call, Content.CALL) for call in calls]
            kind = Content.BESIDE_CALL
        text = message["content"]
        if text and not text.isspace():
            # An assistant's text may begin with its reasoning, so only its end is marked.
            start = "" if message["role"] == "assistant" else self._mark(kind)
            marked["content"] = start + text + self._mark(kind)
        return marked

    def _named(self, holder: Json, kind: Content) -> Json:
        """Marks a tool or a call, in its function's name."""
        function = holder["function"]
        return holder | {"function": function | {"name": function["name"] + self._mark(kind)}}

    def _document(self, document: object) -> object:
        """Marks a document's `text`, or else its longest string."""
        if not isinstance(document, dict):
            return document
        texts = {key: value for key, value in document.items() if isinstance(value, str)}
        if not texts:
            return document
        key = "text" if "text" in texts else max(texts, key=lambda each: len(texts[each]))
        return document | {key: texts[key] + self._mark(Content.DOCUMENT)}
