"""Llama 3: `{"name": "f", "parameters": {...}}`, with or without `<|python_tag|>` before it.

Llama 4 has the same calls. The model writes them between `<|python_start|>` and `<|python_end|>`,
and its template writes them after both.
"""

from typing import Any

from router.model.dialect.collector import Collector
from router.model.dialect.formats.format import ToolFormat
from router.model.dialect.formats.json_calls import call_rule, read_calls
from router.model.dialect.json_text import encode
from router.model.dialect.lark import GAP, Lark, one_of
from router.model.dialect.reader import Reader, Reading
from router.requests.tools import ToolUse

_TAG = "<|python_tag|>"
_START, _END = "<|python_start|>", "<|python_end|>"


def _read(reader: Reader, collector: Collector) -> Reading[None]:
    tag = yield from reader.accept(_TAG)
    yield from read_calls(reader, collector, (_TAG,), marked=bool(tag))


def _grammar(lark: Lark, tools: ToolUse) -> dict[str, str]:
    call = call_rule(lark, tools, "parameters")
    calls = f'{call} (";" {GAP} {call})*' if tools.parallel else call
    return {_TAG: calls, "": calls}


def _read_llama4(reader: Reader, collector: Collector) -> Reading[None]:
    start = yield from reader.accept(_START)
    end = yield from reader.accept(_END)
    called = yield from read_calls(reader, collector, (_START, _END), marked=bool(start or end))
    if called and (yield from reader.next_is(_END)):
        reader.claim()


def _llama4_grammar(lark: Lark, tools: ToolUse) -> dict[str, str]:
    call = call_rule(lark, tools, "parameters")
    calls = lark.rule(f"{call} ({GAP} {call})*" if tools.parallel else call)
    end = lark.marker(_END)
    return {_START: one_of([f"{calls} {end}?", f"{end} {calls}"]), _END: calls, "": calls}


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
LLAMA4 = ToolFormat(
    names=("llama4_json",),
    template_sign=_START,
    openers=(_START, _END),
    bare=("{", "["),
    read=_read_llama4,
    grammar=_llama4_grammar,
)
