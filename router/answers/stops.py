"""Ends a text before its first stop string, however the text is cut into pieces."""

from collections.abc import Sequence

# Decoded text has no surrogates, so one can stand for a special token that is left out of it.
_FIRST_SURROGATE = 0xD800
_SURROGATES = 2048


class StopChecker:
    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = {stop: stop for stop in stops}  # by the form that is sought
        self._with_stand_ins = list(stops)  # each stop, with stand-ins for the tokens seen so far
        self._originals = stops
        self._stand_ins: dict[str, str] = {}  # by the token's spelling
        self._held = ""
        self.found: str | None = None  # the stop string that ended the text

    def push(self, piece: str) -> str:
        """Returns the text that is safe to show. An ending that may begin a stop is held back."""
        if not self._stops:
            return piece
        text = self._held + piece
        matches = [(text.index(form), stop) for form, stop in self._stops.items() if form in text]
        if matches:
            start, self.found = min(matches)
            self._held = ""
            return self._visible(text[:start])
        safe = next(at for at in range(len(text) + 1) if self._begins_a_stop(text[at:]))
        self._held = text[safe:]
        return self._visible(text[:safe])

    def push_unseen(self, spelling: str) -> str:
        """Takes a special token that the text leaves out. Only a stop that spells it sees it."""
        if not any(spelling in stop for stop in self._originals):
            return ""
        if spelling not in self._stand_ins:
            stand_in = chr(_FIRST_SURROGATE + len(self._stand_ins) % _SURROGATES)
            self._stand_ins[spelling] = stand_in
            forms = [form.replace(spelling, stand_in) for form in self._with_stand_ins]
            self._with_stand_ins = forms
            self._stops = dict(zip([*self._originals, *forms], [*self._originals] * 2, strict=True))
        return self.push(self._stand_ins[spelling])

    def flush(self) -> str:
        """Returns what was held back for a stop string that never came."""
        return self._visible(self._held)

    def _visible(self, text: str) -> str:
        return text.encode(errors="ignore").decode() if self._stand_ins else text

    def _begins_a_stop(self, ending: str) -> bool:
        return any(form.startswith(ending) for form in self._stops)
