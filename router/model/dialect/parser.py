"""Splits a model's output into reasoning, text and tool calls, as it comes."""

import re

from router.model.dialect.collector import Collector
from router.model.dialect.formats.format import ToolFormat
from router.model.dialect.parsed import Parsed
from router.model.dialect.reader import Reader, Reading
from router.model.dialect.reasoning import ReasoningState, ReasoningStyle

_NEWLINES = re.compile(r"\n*")


class Parser:
    """Parses one answer. With a response format (`constrained`), it is all calls or all text."""

    def __init__(
        self,
        collector: Collector,
        reasoning: ReasoningStyle | None,
        state: ReasoningState,
        tool_format: ToolFormat | None,
        *,
        constrained: bool,
    ) -> None:
        self._reader = Reader()
        self._collector = collector
        self._constrained = constrained
        self._reading = self._read(reasoning, state, tool_format)

    def push(self, text: str) -> Parsed:
        """Takes the next piece of the output, and returns what has become certain."""
        self._reader.feed(text)
        next(self._reading, None)
        return self._collector.take()

    def flush(self) -> Parsed:
        """Ends the output, and gives up all that was held back."""
        self._reader.end()
        return self.push("")

    def _read(
        self,
        reasoning: ReasoningStyle | None,
        state: ReasoningState,
        tool_format: ToolFormat | None,
    ) -> Reading[None]:
        if reasoning and state is not ReasoningState.OVER:
            yield from self._read_reasoning(reasoning, state)
        if tool_format:
            yield from self._read_calls(tool_format)
        yield from self._reader.until((), self._collector.text.add)
        self._collector.text.end()

    def _read_reasoning(self, style: ReasoningStyle, state: ReasoningState) -> Reading[None]:
        reader = self._reader
        collector = self._collector
        if not (yield from reader.next_is(*style.openers)) and state is ReasoningState.OPTIONAL:
            collector.text.add(reader.claim())
            return
        collector.reasoning.cut()
        yield from reader.until(style.closers, collector.reasoning.add)
        collector.reasoning.cut()
        yield from reader.accept(*style.closers)
        if self._constrained:
            yield from reader.span(_NEWLINES)  # a space may be part of the format
        else:
            yield from reader.next_is(*style.answer_tags[:1])
            collector.text.closer = style.answer_tags[1:]
            collector.text.cut()

    def _read_calls(self, tool_format: ToolFormat) -> Reading[None]:
        reader = self._reader
        text = self._collector.text
        text.add((yield from reader.space()))
        # A response format may ask for the very JSON that a bare call is.
        starts = (
            tool_format.openers if self._constrained else tool_format.openers + tool_format.bare
        )
        found = yield from reader.sees(*starts)
        if self._constrained and not found:
            return
        while found or (yield from reader.until(tool_format.openers, text.add)):
            reader.claim()
            self._collector.open_call()
            yield from tool_format.read(reader, self._collector)
            text.add(reader.claim())
            found = ""
