"""Ends a text before its first stop string, however the text is cut into pieces."""

from collections.abc import Sequence


class StopChecker:
    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.found: str | None = None

    def push(self, piece: str) -> str:
        """The text that is safe to show: an ending that may begin a stop string is held back."""
        if not self._stops:
            return piece
        text = self._held + piece
        if found := [(at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]:
            self._held, (at, self.found) = "", min(found)
            return text[:at]
        safe = next(at for at in range(len(text) + 1) if self._begins_a_stop(text[at:]))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        """What was held back for a stop string that never came."""
        return self._held

    def _begins_a_stop(self, ending: str) -> bool:
        return any(stop.startswith(ending) for stop in self._stops)
