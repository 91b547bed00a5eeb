"""Mistral: `[TOOL_CALLS]f[ARGS]{...}` for each call or, in older models, one JSON list."""

import dataclasses
import re

from router.model.dialect.collector import Collector
from router.model.dialect.formats.format import ToolFormat
from router.model.dialect.formats.json_calls import list_rule, read_calls
from router.model.dialect.json_text import copy_value
from router.model.dialect.lark import GAP, Lark, literal, one_of
from router.model.dialect.reader import Reader, Reading
from router.model.dialect.schemas import arguments_schema
from router.requests.tools import ToolUse

_OPEN, _ID, _ARGS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"
_NAME = re.compile(r"[^\n\[{]*")
_WORD = re.compile(r"\w*")


def _read(reader: Reader, collector: Collector) -> Reading[None]:
    yield from reader.accept(_OPEN)
    yield from reader.space()
    name = (yield from reader.span(_NAME)).strip()
    if not name:
        if not (yield from reader.sees(_OPEN)):
            yield from read_calls(reader, collector, (_OPEN,), marked=True)
        return
    if (yield from reader.accept(_ID)):
        # A model's ids repeat from turn to turn, so ours replace them.
        yield from reader.span(_WORD)
    yield from reader.accept(_ARGS)
    yield from reader.space()
    if collector.can_call(name, marked=True) and (yield from reader.peek()) == "{":
        collector.begin_call(name)
        yield from copy_value(reader, (_OPEN,), collector.add_arguments)
        reader.claim()


def _name_first_grammar(lark: Lark, tools: ToolUse) -> dict[str, str]:
    between = lark.rule(f"({lark.marker(_ID)} /[A-Za-z0-9]{{9}}/)? {lark.marker(_ARGS)}")
    calls = (f"{literal(t.name)} {between} {lark.json(arguments_schema(t))}" for t in tools.tools)
    call = lark.rule(one_of(calls))
    return {_OPEN: f"{call} ({lark.marker(_OPEN)} {call})*" if tools.parallel else call}


def _list_grammar(lark: Lark, tools: ToolUse) -> dict[str, str]:
    return {_OPEN: f"{GAP} {list_rule(lark, tools)}"}


LIST = ToolFormat(
    names=("mistral",),
    template_sign=_OPEN,
    openers=(_OPEN,),
    inner_markers=(_ID, _ARGS),
    short_ids=True,
    read=_read,
    grammar=_list_grammar,
)
NAME_FIRST = dataclasses.replace(LIST, template_sign=_ARGS, grammar=_name_first_grammar)
