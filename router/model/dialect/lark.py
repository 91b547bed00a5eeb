"""Builds a grammar in llguidance's Lark syntax. Methods return expressions to use in rules."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from kvrelay.internal.grammar.compiler import grammar_parts

ANY_TEXT = "/(?s:.*)/"
# Bounded, or a weak model can write whitespace for ever.
GAP = r"/[ \n]{1,2}/?"
_TAG = re.compile(r"(<[^<>\s]+>)")


def marker_parts(marker: str) -> list[str]:
    """Cuts a marker into what may be single tokens: its tags, and the words between them."""
    return [part for part in _TAG.split(marker) if part]


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def one_of(expressions: Iterable[str]) -> str:
    return f"({' | '.join(expressions)})"


class Lark:
    def __init__(self, marker_tokens: Mapping[str, int]) -> None:
        self._marker_tokens = marker_tokens
        self._rules: list[str] = []
        self._subgrammars: list[dict[str, Any]] = []

    def rule(self, expression: str, *, lazy: bool = False) -> str:
        name = f"rule_{len(self._rules)}"
        self._rules.append(f"{name}{'[lazy]' if lazy else ''}: {expression}")
        return name

    def terminal(self, expression: str) -> str:
        name = f"TERMINAL_{len(self._rules)}"
        self._rules.append(f"{name}: {expression}")
        return name

    def marker(self, spelling: str) -> str:
        ids = self._marker_tokens
        parts = marker_parts(spelling)
        return " ".join(f"<[{ids[part]}]>" if part in ids else literal(part) for part in parts)

    def through(self, marker: str, text: str = ANY_TEXT) -> str:
        """Matches `text`, and then the marker.

        Parsers cannot tell a marker's token from its letters, so both count.
        """
        spelled = self.rule(f"{text} {literal(marker)}", lazy=True)
        if marker not in self._marker_tokens:
            return spelled
        return f"({spelled} | {text}? {self.marker(marker)})"

    def json(self, schema: dict[str, Any]) -> str:
        return self._embed([{"json_schema": schema}])

    def grammar(self, source: str) -> str:
        """Embeds another whole grammar."""
        return self._embed(grammar_parts(source))

    def finish(self, start: str) -> str:
        source = "\n".join([f"start: {start}", *self._rules])
        return json.dumps({"grammars": [{"lark_grammar": source}, *self._subgrammars]})

    def _embed(self, grammars: list[dict[str, Any]]) -> str:
        name = grammars[0].get("name") or f"part_{len(self._subgrammars)}"
        self._subgrammars += [grammars[0] | {"name": name}, *grammars[1:]]
        return self.rule(f"@{name}")
