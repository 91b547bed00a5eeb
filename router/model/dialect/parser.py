"""Splits a model's output into reasoning, text and tool calls, as it comes."""

import re

from router.model.dialect.collector import Collector
from router.model.dialect.formats.format import ToolFormat
from router.model.dialect.parsed import Parsed
from router.model.dialect.reader import Reader, Reading
from router.model.dialect.reasoning import ReasoningState, ReasoningStyle

_NEWLINES = re.compile(r"\n*")


class Parser:
    """Parses one output. With a response format (`constrained`), it is all calls or all text.

    It has two stages, so that stop strings can be sought between them: `take_thought` takes the
    reasoning off, and `push_answer` parses what that leaves. `push` runs both.
    """

    def __init__(
        self,
        collector: Collector,
        reasoning: ReasoningStyle | None,
        state: ReasoningState,
        tool_format: ToolFormat | None,
        *,
        constrained: bool,
    ) -> None:
        self._collector = collector
        self._constrained = constrained
        self.is_thinking = state is ReasoningState.OPEN
        self._thought_reader = Reader()
        self._after_thought: list[str] = []
        self._thought: Reading[None] | None = None  # None once the answer has begun
        if reasoning and state is not ReasoningState.OVER:
            self._thought = self._read_thought(reasoning)
        self._reader = Reader()
        self._answer = self._read_answer(tool_format)

    def push(self, text: str) -> Parsed:
        """Takes the next piece of the output, and returns what has become certain."""
        return self.push_answer(self.take_thought(text))

    def flush(self) -> Parsed:
        """Ends the output, and gives up all that was held back."""
        return self.push_answer(self.take_thought("", last=True), last=True)

    def take_thought(self, text: str, *, last: bool = False) -> str:
        """Keeps what is reasoning in the next piece of the output, and returns the rest."""
        if self._thought is None:
            return text
        self._thought_reader.feed(text)
        if last:
            self._thought_reader.end()
        next(self._thought, None)
        if not self._after_thought:
            return ""
        self._thought = None
        return "".join(self._after_thought)

    def push_answer(self, text: str, *, last: bool = False) -> Parsed:
        """Takes the next piece of the answer. Returns what has become certain, reasoning too."""
        self._reader.feed(text)
        if last:
            self._reader.end()
        next(self._answer, None)
        return self._collector.take()

    def _read_thought(self, style: ReasoningStyle) -> Reading[None]:
        reader = self._thought_reader
        collector = self._collector
        if not (yield from reader.next_is(*style.openers)) and not self.is_thinking:
            self._after_thought += [reader.claim(), reader.rest()]
            return
        self.is_thinking = True
        collector.reasoning.cut()
        yield from reader.until(style.closers, collector.reasoning.add)
        collector.reasoning.cut()
        yield from reader.accept(*style.closers)
        self.is_thinking = False
        if self._constrained:
            yield from reader.span(_NEWLINES)  # a space may be part of the format
        else:
            yield from reader.next_is(*style.answer_tags[:1])
            yield from reader.space()
            collector.text.closer = style.answer_tags[1:]
            collector.text.cut()
        self._after_thought.append(reader.rest())

    def _read_answer(self, tool_format: ToolFormat | None) -> Reading[None]:
        if tool_format:
            yield from self._read_calls(tool_format)
        yield from self._reader.until((), self._collector.text.add)
        self._collector.text.end()
        self._collector.reasoning.cut()

    def _read_calls(self, tool_format: ToolFormat) -> Reading[None]:
        reader = self._reader
        text = self._collector.text
        text.add((yield from reader.space()))
        # A response format may ask for the very JSON that a bare call is.
        starts = (
            tool_format.openers if self._constrained else tool_format.openers + tool_format.bare
        )
        found = bool((yield from reader.sees(*starts)))
        if self._constrained and not found:
            return
        found = found or tool_format.bare_name
        while found or (yield from reader.until(tool_format.openers, text.add)):
            reader.claim()
            self._collector.open_call()
            yield from tool_format.read(reader, self._collector)
            text.add(reader.claim())
            found = False
