"""Hermes, Qwen and Granite 4: `<tool_call>{"name": "f", "arguments": {...}}</tool_call>`."""

from functools import partial

from router.model.dialect.formats.format import ToolFormat
from router.model.dialect.formats.json_calls import call_rule, read_tagged
from router.model.dialect.lark import GAP, Lark
from router.requests.tools import ToolUse

OPEN, CLOSE = "<tool_call>", "</tool_call>"


def _grammar(lark: Lark, tools: ToolUse) -> dict[str, str]:
    rest = lark.rule(f"{GAP} {call_rule(lark, tools)} {GAP} {lark.marker(CLOSE)}")
    more = f"({GAP} {lark.marker(OPEN)} {rest})*" if tools.parallel else ""
    return {OPEN: f"{rest} {more}"}


FORMAT = ToolFormat(
    names=("hermes", "granite4"),
    template_sign=OPEN,
    openers=(OPEN,),
    inner_markers=(CLOSE,),
    read=partial(read_tagged, OPEN, CLOSE),
    grammar=_grammar,
)
