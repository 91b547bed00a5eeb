"""Ends a text before its first stop string, however the text is cut into pieces."""

from collections.abc import Sequence


class StopChecker:
    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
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
            return text[:start]
        safe = next(at for at in range(len(text) + 1) if self._begins_a_stop(text[at:]))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        """Returns what was held back for a stop string that never came."""
        return self._held

    def _begins_a_stop(self, ending: str) -> bool:
        return any(stop.startswith(ending) for stop in self._stops)
