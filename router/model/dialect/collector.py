"""Collects what a parser finds: reasoning, text and calls."""

import re
from collections.abc import Callable

from router.model.dialect.parsed import CallDelta, Parsed
from router.model.dialect.reader import marker_pattern
from router.requests.tools import ToolUse

_PLAIN_NAME = re.compile(r"[\w.:/-]+")


class TextBuffer:
    """Collects text, without the `hidden` markers.

    Whitespace is held back until the next word, since a call that follows drops it.
    """

    def __init__(self, hidden: tuple[str, ...]) -> None:
        self.hidden = hidden
        self.closer: tuple[str, ...] = ()  # a tag that is dropped only if no word follows it
        self._ready: list[str] = []
        self._space: list[str] = []
        self._undecided = ""  # may be the beginning of a hidden marker
        self._has_words = False
        self._after_cut = False

    def add(self, text: str) -> None:
        text = self._undecided + text
        self._undecided = ""
        at = 0
        for found in marker_pattern(self.hidden + self.closer, or_beginning=True).finditer(text):
            self._show(text[at : found.start()])
            at = found.end()
            if found.lastindex:
                self._undecided = found[0]
            elif found[0] in self.closer:
                self._space.append(found[0])
        self._show(text[at:])

    def cut(self) -> None:
        """Drops the whitespace at this point, except what separates earlier and later words."""
        self._settle()
        self._space.clear()
        self._after_cut = True

    def begin_paragraph(self) -> None:
        """Keeps the next words apart from any earlier ones."""
        self._settle()
        if self._has_words:
            self.cut()
            self.add("\n\n")

    def end(self) -> None:
        self._settle()
        for tag in set(self.closer).intersection(self._space):
            self._space.remove(tag)
        if not self._after_cut:
            self._ready += self._space
        self._space.clear()

    def take(self) -> str:
        text = "".join(self._ready)
        self._ready.clear()
        return text

    def _settle(self) -> None:
        self._show(self._undecided)
        self._undecided = ""

    def _show(self, text: str) -> None:
        if words := text.rstrip():
            spaced = "".join(self._space) + words
            self._ready.append(
                spaced if self._has_words or not self._after_cut else spaced.lstrip()
            )
            self._space.clear()
            self._has_words = True
            self._after_cut = False
        self._space.append(text[len(words) :])


class Collector:
    def __init__(
        self,
        tools: ToolUse | None,
        hidden: tuple[str, ...],
        inner: tuple[str, ...],
        new_id: Callable[[], str],
        *,
        has_reasoning: bool = True,
    ) -> None:
        """Hidden markers that are `inner` to calls, such as [ARGS], are text until a call opens."""
        self._hidden = hidden
        outer = tuple(marker for marker in hidden if marker not in inner)
        self.reasoning = TextBuffer(outer)
        self.text = TextBuffer(outer)
        self.thoughts = self.reasoning if has_reasoning else self.text  # for those among the calls
        self.tools = {tool.name: tool for tool in tools.tools} if tools else {}
        self._parallel = tools is not None and tools.parallel
        self._new_id = new_id
        self._index = -1
        self._head: tuple[str, str] | None = None  # the id and name, until they are sent
        self._arguments: list[str] = []
        self._deltas: list[CallDelta] = []

    def open_call(self) -> None:
        self.text.hidden = self._hidden

    def can_call(self, name: str, *, marked: bool) -> bool:
        """Whether this name makes a call.

        After a marker a made-up name does too, so that the client can correct the model.
        """
        return name in self.tools or (marked and _PLAIN_NAME.fullmatch(name) is not None)

    def begin_call(self, name: str) -> None:
        self._close_delta()
        self.text.cut()
        self._index += 1
        self._head = self._new_id(), name

    def add_arguments(self, text: str) -> None:
        self._arguments.append(text)

    def take(self) -> Parsed:
        self._close_delta()
        deltas = self._deltas
        self._deltas = []
        return Parsed(self.reasoning.take(), self.text.take(), deltas)

    def _close_delta(self) -> None:
        arguments = "".join(self._arguments)
        if (self._head or arguments) and (self._parallel or self._index == 0):
            call_id, name = self._head or (None, None)
            self._deltas.append(CallDelta(self._index, call_id, name, arguments))
        self._head = None
        self._arguments.clear()
