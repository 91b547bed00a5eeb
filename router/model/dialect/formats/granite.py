"""Granite 3: `<|tool_call|>[{"name": "f", "arguments": {...}}, ...]`."""

from typing import Any

from router.model.dialect.collector import Collector
from router.model.dialect.formats.format import ToolFormat
from router.model.dialect.formats.json_calls import list_rule, read_calls
from router.model.dialect.json_text import encode
from router.model.dialect.lark import GAP, Lark
from router.model.dialect.reader import Reader, Reading
from router.requests.tools import ToolUse

# Whatever its template asks for, Granite 3.1 may write the second, or neither.
_OPENERS = ("<|tool_call|>", "<tool_call>")
_CLOSE = "</tool_call>"


def _read(reader: Reader, collector: Collector) -> Reading[None]:
    opener = yield from reader.accept(*_OPENERS)
    called = yield from read_calls(reader, collector, (*_OPENERS, _CLOSE), marked=bool(opener))
    if called and (yield from reader.next_is(_CLOSE)):
        reader.claim()


def _grammar(lark: Lark, tools: ToolUse) -> dict[str, str]:
    calls = list_rule(lark, tools)
    return dict.fromkeys(_OPENERS, f"{GAP} {calls}") | {"": calls}


def _write(calls: list[tuple[str, Any]]) -> str:
    return _OPENERS[0] + encode([{"name": name, "arguments": values} for name, values in calls])


FORMAT = ToolFormat(
    names=("granite",),
    template_sign=_OPENERS[0],
    openers=_OPENERS,
    bare=("[",),
    inner_markers=(_CLOSE,),
    read=_read,
    grammar=_grammar,
    write=_write,
)
