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
    """The value, or INVALID."""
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
    """Only brackets and quotes are checked. Outside a string, a stop ends an unclosed value."""
    if (yield from reader.peek()) not in ("{", "[", '"'):
        sink((yield from reader.span(_SCALAR)))
        return
    depth = 0
    while (mark := (yield from reader.until((*_DEPTH, '"', *stops), sink))) and mark not in stops:
        sink((yield from reader.character()))
        if mark == '"':
            yield from _copy_rest_of_string(reader, sink)
        depth += _DEPTH.get(mark, 0)
        if depth == 0:
            return


def _copy_rest_of_string(reader: Reader, sink: Sink) -> Reading[None]:
    while mark := (yield from reader.until(('"', "\\"), lambda s: sink(s.translate(_ESCAPES)))):
        sink((yield from reader.character()))
        if mark == '"':
            return
        sink((yield from reader.character()))


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")
