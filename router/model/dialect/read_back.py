"""Checks a tool-call parser against the chat template, which writes calls as the model does."""

import logging
import re
from collections.abc import Callable

from router.errors import InvalidRequest
from router.model.dialect.dialect import Dialect
from router.model.dialect.formats import FORMATS
from router.model.dialect.json_text import decode
from router.requests.chat import Chat
from router.requests.schema import Json

logger = logging.getLogger(__name__)

Render = Callable[[Dialect, Chat], str]

_TAG_OR_LETTER = re.compile(r"<[^<>\s]+>|\S")
_NAME = "get_tide"
_ARGUMENTS = {"port": "Cork", "days": 2}
_PROPERTIES = {
    "port": {"type": "string", "description": "Where"},
    "days": {"type": "integer", "description": "How far ahead"},
}
_TOOL = {
    "name": _NAME,
    "description": "Gives the tides.",
    "parameters": {"type": "object", "properties": _PROPERTIES, "required": ["port"]},
}


def checked(dialect: Dialect, render: Render, *, named: bool) -> Dialect:
    """Returns a dialect that reads the template's calls back, or else this one, with a warning.

    A parser that the user has `named` is never replaced.
    """
    output = written_call(dialect, render)
    if reads(dialect, output):
        return dialect
    others = (dialect.with_format(each) for each in FORMATS)
    better = next((other for other in others if reads(other, output)), None)
    if better and not named:
        return better
    logger.warning(
        "The tool-call parser %s does not read a call as the chat template writes it, so the "
        "model's calls may arrive as text. %s",
        dialect.tool_format.names[0],
        f"--tool-call-parser {better.tool_format.names[0]} does."
        if better
        else 'No parser does. With tool_choice "required", a grammar enforces one that is read.',
    )
    return dialect


def written_call(dialect: Dialect, render: Render) -> str:
    """Returns a prompt's text from where its one call begins, or "" if the template refuses it."""
    call = {"id": "abcdefghi", "function": {"name": _NAME, "arguments": _ARGUMENTS}}
    try:
        called = render(dialect, _answered_with({"tool_calls": [call]}))
        spoken = render(dialect, _answered_with({"content": "Soon."}))
    except InvalidRequest:
        return ""
    # The two prompts part where the model's own output begins.
    pairs = zip(_TAG_OR_LETTER.finditer(called), _TAG_OR_LETTER.findall(spoken), strict=False)
    start = next((ours.start() for ours, other in pairs if ours[0] != other), len(called))
    return called[start:]


def reads(dialect: Dialect, output: str) -> bool:
    """Whether the parser finds that call in the output, with no markup left before it."""
    parser = dialect.parser("", _answered_with({}).tool_use(), constrained=False)
    assert parser
    pieces = [*map(parser.push, output), parser.flush()]
    first = next((at for at, piece in enumerate(pieces) if piece.calls), 0)
    deltas = [delta for piece in pieces for delta in piece.calls]
    return (
        not any(piece.text for piece in pieces[: first + 1])
        and [delta.name for delta in deltas if delta.name] == [_NAME]
        and decode("".join(delta.arguments for delta in deltas)) == _ARGUMENTS
    )


def _answered_with(answer: Json) -> Chat:
    messages = [{"role": "user", "content": "When is high water?"}, {"role": "assistant"} | answer]
    tools = [{"function": _TOOL}]
    return Chat.parse({"messages": messages, "tools": tools, "add_generation_prompt": False})
