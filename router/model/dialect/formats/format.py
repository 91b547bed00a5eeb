"""What a tool-call format has to say about itself."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from router.model.dialect.collector import Collector
from router.model.dialect.lark import Lark
from router.model.dialect.reader import Reader, Reading
from router.requests.schema import Json
from router.requests.tools import ToolUse


@dataclass(frozen=True, kw_only=True)
class ToolFormat:
    names: tuple[str, ...]  # for --tool-call-parser
    template_sign: str  # a chat template that holds this text has this format
    openers: tuple[str, ...]  # begin a call, anywhere in the answer
    bare: tuple[str, ...] = ()  # may begin a call without an opener, at the answer's start
    bare_name: bool = False  # so may a tool's name
    inner_markers: tuple[str, ...] = ()  # the others that a tokenizer may have tokens for
    short_ids: bool = False  # the template takes only ids of nine letters and digits
    # Starts at an opener or a bare call. What it reads and does not claim is text.
    read: Callable[[Reader, Collector], Reading[None]]
    # For each opener, the rule for all that follows it. That of a bare call is under "".
    grammar: Callable[[Lark, ToolUse], dict[str, str]]
    # Spells a past turn's calls, each a name and arguments, where the template cannot.
    write: Callable[[list[tuple[str, Any]]], str] | None = None
    # Reshapes a chat's messages, for a template that has its own way with calls and results.
    history: Callable[[list[Json]], list[Json]] | None = None
    # Set if plain text has a header too, so that `read` is needed even without tools. It gives the
    # rule for an answer with its header, from the response format's grammar if there is one.
    framed_answer: Callable[[Lark, str | None], str] | None = None
