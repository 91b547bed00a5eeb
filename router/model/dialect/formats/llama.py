"""Llama 3: `{"name": "f", "parameters": {...}}`, with or without `<|python_tag|>` before it."""

from typing import Any

from router.model.dialect.collector import Collector
from router.model.dialect.formats.format import ToolFormat
from router.model.dialect.formats.json_calls import call_rule, read_calls
from router.model.dialect.json_text import encode
from router.model.dialect.lark import GAP, Lark
from router.model.dialect.reader import Reader, Reading
from router.requests.tools import ToolUse

_TAG = "<|python_tag|>"


def _read(reader: Reader, collector: Collector) -> Reading[None]:
    tag = yield from reader.accept(_TAG)
    yield from read_calls(reader, collector, (_TAG,), marked=bool(tag))


def _grammar(lark: Lark, tools: ToolUse) -> dict[str, str]:
    call = call_rule(lark, tools, "parameters")
    calls = f'{call} (";" {GAP} {call})*' if tools.parallel else call
    return {_TAG: calls, "": calls}


def _write(calls: list[tuple[str, Any]]) -> str:
    return "; ".join(encode({"name": name, "parameters": values}) for name, values in calls)


FORMAT = ToolFormat(
    names=("llama3_json", "llama4_json"),
    template_sign="<|start_header_id|>ipython",
    openers=(_TAG,),
    bare=("{", "["),
    read=_read,
    grammar=_grammar,
    write=_write,
)
