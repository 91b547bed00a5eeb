"""Ends a text before its first stop string, however the text is cut into pieces."""

from collections.abc import Sequence


class StopChecker:
    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self._unseen: set[int] = set()  # the places in the held text that are never shown
        self.found: str | None = None  # the stop string that ended the text

    def push(self, piece: str) -> str:
        """Returns the text that is safe to show. An ending that may begin a stop is held back."""
        if not self._stops:
            return piece
        text = self._held + piece
        matches = [(text.index(stop), stop) for stop in self._stops if stop in text]
        if matches:
            start, self.found = min(matches)
            self._held = ""
            return self._release(text[:start])
        safe = next(at for at in range(len(text) + 1) if self._begins_a_stop(text[at:]))
        self._held = text[safe:]
        return self._release(text[:safe])

    def push_unseen(self, spelling: str) -> str:
        """Takes a special token that the text leaves out. Only a stop that spells it sees it."""
        if not any(spelling in stop for stop in self._stops):
            return ""
        self._unseen.update(range(len(self._held), len(self._held) + len(spelling)))
        return self.push(spelling)

    def flush(self) -> str:
        """Returns what was held back for a stop string that never came."""
        return self._release(self._held)

    def _release(self, text: str) -> str:
        """Returns the front of the held text, without its unseen parts."""
        if not self._unseen:
            return text
        shown = "".join(letter for at, letter in enumerate(text) if at not in self._unseen)
        self._unseen = {at - len(text) for at in self._unseen if at >= len(text)}
        return shown

    def _begins_a_stop(self, ending: str) -> bool:
        return any(stop.startswith(ending) for stop in self._stops)
