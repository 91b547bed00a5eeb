"""Finds where a JSON value ends, while passing it on."""

import json
import re
from typing import Any, NoReturn

from router.model.dialect.reader import Reader, Reading, Sink

INVALID = object()

_SCALAR = re.compile(r"[\w.+-]*")
_DEPTH = {"{": 1, "[": 1, "}": -1, "]": -1}
# Models put raw line breaks in strings, which JSON forbids.
_ESCAPES = {code: json.dumps(chr(code))[1:-1] for code in range(0x20)}


def decode(text: str) -> Any:
    """Returns the JSON's value, or INVALID."""
    try:
        return json.loads(text, parse_constant=_refuse)
    except (ValueError, RecursionError):
        return INVALID


def encode(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def read_value(reader: Reader, stops: tuple[str, ...]) -> Reading[str]:
    pieces: list[str] = []
    yield from copy_value(reader, stops, pieces.append)
    return "".join(pieces)


def copy_value(reader: Reader, stops: tuple[str, ...], sink: Sink) -> Reading[None]:
    """Passes one JSON value on to the sink. Only its brackets and quotes are checked.

    Outside a string, any of `stops` ends a value that is still open.
    """
    if (yield from reader.peek()) not in ("{", "[", '"'):
        sink((yield from reader.span(_SCALAR)))
        return
    depth = 0
    while True:
        mark = yield from reader.until((*_DEPTH, '"', *stops), sink)
        if not mark or mark in stops:
            return
        sink((yield from reader.character()))
        if mark == '"':
            yield from _copy_rest_of_string(reader, sink)
        depth += _DEPTH.get(mark, 0)
        if depth == 0:
            return


def _copy_rest_of_string(reader: Reader, sink: Sink) -> Reading[None]:
    while True:
        mark = yield from reader.until(('"', "\\"), lambda s: sink(s.translate(_ESCAPES)))
        if not mark:
            return
        sink((yield from reader.character()))
        if mark == '"':
            return
        sink((yield from reader.character()))  # the one that the backslash escapes


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")
