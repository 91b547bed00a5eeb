"""Keeps a control token that is spelt out in a chat's text, such as `<|im_end|>`, from being one.

A seam goes into each such spelling before the template runs. The prompt is then tokenised piece by
piece between its seams, so only what the template itself wrote can become a control token.
"""

import re
import secrets
from collections.abc import Collection, Iterable
from itertools import groupby
from typing import Any

from router.requests.schema import Json

SEAM = f"s{secrets.token_hex(5)}x"  # letters and digits, which no template escapes


class ControlTokens:
    def __init__(self, spellings: Collection[str], markers: Collection[str]) -> None:
        """`markers` are those that the model writes around its reasoning and its calls."""
        self._any = _first_letters(spellings)
        self._not_markers = _first_letters(each for each in spellings if each not in markers)

    def as_text(self, variables: Json, *, continue_final_message: bool) -> Json:
        """Returns a template's variables with a seam in every control token of untrusted text.

        A system message is trusted, as is the one that the client wants continued.
        """
        messages = list(map(self._message, variables["messages"]))
        if continue_final_message and messages[-1]["role"] == "assistant":
            messages[-1] = variables["messages"][-1]
        others = {name: _seamed(variables[name], self._any) for name in ("tools", "documents")}
        return variables | others | {"messages": messages}

    def as_text_throughout(self, variables: Json) -> Json:
        """Returns a template's variables with a seam in every control token, trusted or not."""
        return {name: _seamed(value, self._any) for name, value in variables.items()}

    def seamed(self, text: str) -> str:
        """Returns an untrusted text with a seam in every control token."""
        return str(_seamed(text, self._any))

    def _message(self, message: Json) -> Json:
        if message["role"] == "system":
            return message
        seamed: Json = _seamed(message, self._any)
        if message["role"] == "assistant":  # it may have quoted a document
            seamed["content"] = _seamed(message["content"], self._not_markers)
        return seamed


def _seamed(value: Any, first_letters: re.Pattern[str]) -> Any:
    if isinstance(value, str):
        return first_letters.sub(rf"\g<0>{SEAM}", value) if first_letters.search(value) else value
    if isinstance(value, list):
        return [_seamed(each, first_letters) for each in value]
    if isinstance(value, dict):
        return {_seamed(k, first_letters): _seamed(v, first_letters) for k, v in value.items()}
    return value


def _first_letters(spellings: Iterable[str]) -> re.Pattern[str]:
    """Matches the first letter of each spelling, even where two overlap."""
    ordered = sorted({each for each in spellings if len(each) > 1})
    branches = (
        f"{re.escape(letter)}(?={_any_of([each[1:] for each in group])})"
        for letter, group in groupby(ordered, lambda each: each[0])
    )
    return re.compile("|".join(branches) or "(?!)")


def _any_of(ordered: list[str]) -> str:
    """Returns a regex shaped as a trie, so that a thousand spellings cost no more than one."""
    if len(ordered) == 1 or not ordered[0]:
        return re.escape(ordered[0])
    branches = (
        re.escape(letter) + _any_of([each[1:] for each in group])
        for letter, group in groupby(ordered, lambda each: each[0])
    )
    return f"(?:{'|'.join(branches)})"
