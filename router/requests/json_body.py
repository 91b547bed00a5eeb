"""Reads a client's JSON, within limits."""

import itertools
import json
import re
from typing import Any

from router.errors import InvalidRequest

MAX_DEPTH = 64
MAX_CONTAINERS = 200_000  # an empty one is 3 bytes of a body, and 60 of memory
MAX_COMMAS = 1_200_000  # outside strings: enough for a million token ids

_SURROGATE = re.compile("[\ud800-\udfff]")
_ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
# These never backtrack, so they take linear time.
_STRING = r'"[^"\\]*+(?:\\.[^"\\]*+)*+"?'
_ALL_BUT_BRACKETS = re.compile(rf'(?:{_STRING}|[^"\[\]{{}}]++)++', re.DOTALL)
_TOO_MANY_COMMAS = re.compile(rf'(?:(?:{_STRING}|[^",]++)*+,){{{MAX_COMMAS + 1}}}+', re.DOTALL)


def read_json(raw: bytes | str, what: str = "The body") -> dict[str, Any]:
    """Parses a JSON object, or raises InvalidRequest. `what` names it in the error."""
    try:
        text = raw if isinstance(raw, str) else raw.decode("utf-8-sig", errors="surrogatepass")
        _check_structure(text, what)
        fields = json.loads(text)
    except ValueError as error:
        raise InvalidRequest(f"{what} is not valid JSON: {error}.") from error
    if not isinstance(fields, dict):
        raise InvalidRequest(f"{what} should be a JSON object.")
    if not _may_have_surrogates(text):
        return fields
    # Half an emoji is mended, not refused: an agent would send the same history for ever.
    mended, count = _SURROGATE.subn("\ufffd", json.dumps(fields, ensure_ascii=False))
    return json.loads(mended) if count else fields


def read_model_name(raw: bytes) -> str:
    """Returns a body's `model`. One that is no string is left for the schema to refuse."""
    name = read_json(raw).get("model")
    return name if isinstance(name, str) else ""


def _may_have_surrogates(text: str) -> bool:
    return bool(_ESCAPED_SURROGATE.search(text) or (not text.isascii() and _SURROGATE.search(text)))


def _check_structure(text: str, what: str) -> None:
    """Refuses JSON that is too deep or has too many parts, before parsing has cost memory."""
    if text.count(",") > MAX_COMMAS and _TOO_MANY_COMMAS.match(text):
        raise InvalidRequest(f"{what} has more than {MAX_COMMAS} values.")
    # With a count, so that a body of nothing but small containers is not read to its end.
    brackets = _ALL_BUT_BRACKETS.sub("", text, count=2 * MAX_CONTAINERS + 1)
    steps = (1 if bracket in "[{" else -1 for bracket in brackets[: 2 * MAX_CONTAINERS])
    if max(itertools.accumulate(steps), default=0) > MAX_DEPTH:
        raise InvalidRequest(f"{what} is nested more than {MAX_DEPTH} deep.")
    if len(brackets) > 2 * MAX_CONTAINERS:
        raise InvalidRequest(f"{what} has more than {MAX_CONTAINERS} objects and arrays.")
