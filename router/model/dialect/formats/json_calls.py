"""What most formats share: calls written as `{"name": "f", "arguments": {...}}`."""

from router.model.dialect.collector import Collector
from router.model.dialect.json_text import copy_value, decode, encode, read_value
from router.model.dialect.lark import GAP, Lark, literal, one_of
from router.model.dialect.reader import Reader, Reading
from router.model.dialect.schemas import arguments_schema
from router.requests.tools import ToolUse

_ARGUMENT_KEYS = ("arguments", "parameters")
_OTHER_KEYS = ("name", "type", "id")


def read_calls(
    reader: Reader, collector: Collector, stops: tuple[str, ...], *, marked: bool
) -> Reading[bool]:
    """Reads one call or several, in a list or not. Returns whether all that it read is calls."""
    listed = yield from reader.next_is("[")
    while (yield from _read_call(reader, collector, stops, marked)):
        separator = yield from reader.next_is(",", ";")
        yield from reader.space()
        if (yield from reader.peek()) != "{":
            if (listed and (yield from reader.accept("]"))) or separator:
                reader.claim()
            return True
    return False


def call_rule(lark: Lark, tools: ToolUse, arguments_key: str = "arguments") -> str:
    heads = {f'{{"name": {encode(tool.name)}, "{arguments_key}":': tool for tool in tools.tools}
    calls = (
        f'{literal(head)} " "? {lark.json(arguments_schema(tool))} "}}"'
        for head, tool in heads.items()
    )
    return lark.rule(one_of(calls))


def list_rule(lark: Lark, tools: ToolUse) -> str:
    call = call_rule(lark, tools)
    more = f'("," {GAP} {call})*' if tools.parallel else ""
    return lark.rule(f'"[" {call} {more} "]"')


def _read_call(
    reader: Reader, collector: Collector, stops: tuple[str, ...], marked: bool
) -> Reading[bool]:
    """Reads one call. It gives up at the first sign of other JSON, so that such text streams."""
    if not (yield from reader.next_is("{")):
        return False
    name = ""
    arguments = "{}"
    mark = ","
    while mark == ",":
        key = yield from _read_key(reader)
        if key in _ARGUMENT_KEYS and name and (yield from reader.peek()) == "{":
            collector.begin_call(name)
            yield from copy_value(reader, stops, collector.add_arguments)
            reader.claim()
            return (yield from _read_rest_of_call(reader, stops))
        if key not in _ARGUMENT_KEYS + _OTHER_KEYS:
            return False
        value = yield from read_value(reader, stops)
        if key == "name":
            name = decode(value)
            if not isinstance(name, str) or not collector.can_call(name, marked=marked):
                return False
        elif key in _ARGUMENT_KEYS:
            arguments = _as_object(value)
            if not arguments:
                return False
        mark = yield from reader.next_is(",", "}")
    if not (name and mark):
        return False
    # The arguments came before the name, or as a string, or not at all.
    collector.begin_call(name)
    collector.add_arguments(arguments)
    reader.claim()
    return True


def _read_rest_of_call(reader: Reader, stops: tuple[str, ...]) -> Reading[bool]:
    while (yield from reader.next_is(",")):
        if (yield from _read_key(reader)) not in _OTHER_KEYS:
            return False
        yield from read_value(reader, stops)
    yield from reader.accept("}")  # models often forget it
    reader.claim()
    return True


def _read_key(reader: Reader) -> Reading[object]:
    """Reads up to the key's value. None if there is no key."""
    yield from reader.space()
    if (yield from reader.peek()) != '"':
        return None
    key = decode((yield from read_value(reader, ())))
    if not (yield from reader.next_is(":")):
        return None
    yield from reader.space()
    return key


def _as_object(text: str) -> str:
    """Returns the text of the object that this JSON is, or holds as a string. "" if neither."""
    value = decode(text)
    if value in (None, ""):
        return "{}"
    if isinstance(value, str):
        text = value
        value = decode(text)
    # An escape in the string may have been half of a surrogate pair, which UTF-8 cannot carry.
    return text.encode(errors="backslashreplace").decode() if isinstance(value, dict) else ""


def read_tagged(opener: str, closer: str, reader: Reader, collector: Collector) -> Reading[None]:
    """Reads the calls between two tags, and the tags."""
    yield from reader.accept(opener)
    called = yield from read_calls(reader, collector, (opener, closer), marked=True)
    if called and (yield from reader.next_is(closer)):
        reader.claim()
