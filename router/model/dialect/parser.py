"""Splits a model's output into reasoning, text and tool calls, as it comes."""

import re

from router.model.dialect.formats.format import Format
from router.model.dialect.parsed import Parsed
from router.model.dialect.reader import Reader, Reading
from router.model.dialect.reasoning import Reasoning, Thought
from router.model.dialect.reply import Reply

_NEWLINES = re.compile(r"\n*")


class Parser:
    """One answer. With a response format (`constrained`), it is all calls or all text."""

    def __init__(
        self,
        reply: Reply,
        reasoning: Reasoning | None,
        thought: Thought,
        calls: Format | None,
        *,
        constrained: bool,
    ) -> None:
        self._reader = Reader()
        self._reply = reply
        self._constrained = constrained
        self._reading = self._read(reasoning, thought, calls)

    def push(self, text: str) -> Parsed:
        self._reader.feed(text)
        next(self._reading, None)
        return self._reply.take()

    def flush(self) -> Parsed:
        """Ends the output, and gives up all that was held back."""
        self._reader.end()
        return self.push("")

    def _read(
        self, reasoning: Reasoning | None, thought: Thought, calls: Format | None
    ) -> Reading[None]:
        if reasoning and thought is not Thought.OVER:
            yield from self._read_reasoning(reasoning, thought)
        if calls:
            yield from self._read_calls(calls)
        yield from self._reader.until((), self._reply.text.add)
        self._reply.text.end()

    def _read_reasoning(self, style: Reasoning, thought: Thought) -> Reading[None]:
        reader, reply = self._reader, self._reply
        if not (yield from reader.next_is(*style.openers)) and thought is Thought.OPTIONAL:
            reply.text.add(reader.claim())
            return
        reply.reasoning.cut()
        yield from reader.until(style.closers, reply.reasoning.add)
        reply.reasoning.cut()
        yield from reader.accept(*style.closers)
        if self._constrained:
            yield from reader.span(_NEWLINES)  # a space may be part of the format
        else:
            yield from reader.next_is(*style.answer_tags[:1])
            reply.text.closer = style.answer_tags[1:]
            reply.text.cut()

    def _read_calls(self, calls: Format) -> Reading[None]:
        reader, text = self._reader, self._reply.text
        text.add((yield from reader.space()))
        # A response format may ask for the very JSON that a bare call is.
        starts = calls.openers if self._constrained else calls.openers + calls.bare
        found = yield from reader.sees(*starts)
        if self._constrained and not found:
            return
        while found or (yield from reader.until(calls.openers, text.add)):
            reader.claim()
            self._reply.open_call()
            yield from calls.read(reader, self._reply)
            text.add(reader.claim())
            found = ""
