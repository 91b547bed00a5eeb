"""Lets a parser be written as if the whole text were there.

A parser is a generator, which pauses whenever its next step depends on text that has not come. So
its result cannot depend on how the text is cut. It never goes back, so its time is linear.
"""

import functools
import re
from collections.abc import Callable, Generator
from typing import TypeAlias, TypeVar

T = TypeVar("T")
Reading: TypeAlias = Generator[None, None, T]
Sink: TypeAlias = Callable[[str], object]

_SPACE = re.compile(r"\s*")


@functools.cache
def marker_pattern(markers: tuple[str, ...], *, or_beginning: bool) -> re.Pattern[str]:
    """Matches a marker or, as group 1, an ending of the text that more text could make into one."""
    patterns = [re.escape(marker) for marker in sorted(markers, key=len, reverse=True)]
    beginnings = {re.escape(marker[:n]) for marker in markers for n in range(1, len(marker))}
    if or_beginning and beginnings:
        patterns.insert(0, rf"({'|'.join(sorted(beginnings))})\Z")
    return re.compile("|".join(patterns) or "(?!)")


class Reader:
    def __init__(self) -> None:
        self._text = ""
        self._at = 0
        self._ended = False
        self._unclaimed: list[str] = []

    def feed(self, text: str) -> None:
        self._text = self._text[self._at :] + text
        self._at = 0

    def end(self) -> None:
        self._ended = True

    def claim(self) -> str:
        """Takes all that was read since the last claim. What no call claims goes out as text."""
        text = "".join(self._unclaimed)
        self._unclaimed.clear()
        return text

    def rest(self) -> str:
        """Reads all that has come, without waiting for more."""
        return self._take(len(self._text))

    def peek(self) -> Reading[str]:
        """Returns the next character without reading it, or "" at the end."""
        while self._at == len(self._text) and not self._ended:
            yield
        return self._text[self._at : self._at + 1]

    def character(self) -> Reading[str]:
        character = yield from self.peek()
        return self._take(self._at + len(character))

    def sees(self, *markers: str) -> Reading[str]:
        """Returns the marker that comes next without reading it, or "" if none does."""
        yield from self.peek()
        while found := self._pattern(markers).match(self._text, self._at):
            if not found.lastindex:
                return found[0]
            yield
        return ""

    def accept(self, *markers: str) -> Reading[str]:
        """Reads and returns the marker that comes next, or returns "" if none does."""
        marker = yield from self.sees(*markers)
        return self._take(self._at + len(marker))

    def next_is(self, *markers: str) -> Reading[str]:
        """Skips any whitespace, and then accepts a marker."""
        yield from self.space()
        return (yield from self.accept(*markers))

    def space(self) -> Reading[str]:
        return self.span(_SPACE)

    def span(self, run: re.Pattern[str]) -> Reading[str]:
        """Reads a run of characters. `run` is one character class with a star."""
        pieces = []
        while (yield from self.peek()):
            found = run.match(self._text, self._at)
            if not (found and found[0]):
                break
            pieces.append(self._take(found.end()))
        return "".join(pieces)

    def until(self, markers: tuple[str, ...], sink: Sink) -> Reading[str]:
        """Passes text on as it comes, up to a marker. Returns that, unread, or "" at the end."""
        while True:
            found = self._pattern(markers).search(self._text, self._at)
            text = self._take(found.start() if found else len(self._text))
            if text:
                sink(text)
            if found and not found.lastindex:
                return found[0]
            if self._ended:
                return ""
            yield

    def _pattern(self, markers: tuple[str, ...]) -> re.Pattern[str]:
        return marker_pattern(markers, or_beginning=not self._ended)

    def _take(self, end: int) -> str:
        text = self._text[self._at : end]
        self._at = end
        self._unclaimed.append(text)
        return text
