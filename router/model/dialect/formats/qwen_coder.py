"""Qwen3-Coder: `<tool_call><function=f><parameter=key>value</parameter></function></tool_call>`.

Every tag and every value is on a line of its own.
"""

import re

from router.model.dialect.collector import Collector
from router.model.dialect.formats import xml_values
from router.model.dialect.formats.format import ToolFormat
from router.model.dialect.formats.hermes import CLOSE, OPEN
from router.model.dialect.formats.xml_values import Parameter
from router.model.dialect.json_text import encode
from router.model.dialect.lark import ANY_TEXT, GAP, Lark, literal, one_of
from router.model.dialect.reader import Reader, Reading
from router.requests.tools import Tool, ToolUse

_FUNCTION, _END_FUNCTION = "<function=", "</function>"
_PARAMETER, _END_PARAMETER = "<parameter=", "</parameter>"
# The last two end a value whose own tag the model forgot.
_VALUE_ENDS = (
    f"\n{_END_PARAMETER}",
    _END_PARAMETER,
    f"\n{_PARAMETER}",
    f"\n{_END_FUNCTION}\n{CLOSE}",
)
_NAME = re.compile(r"[^<>\n]*")


def _read(reader: Reader, collector: Collector) -> Reading[None]:
    opener = yield from reader.accept(OPEN)  # the model sometimes leaves it out
    if not (yield from reader.next_is(_FUNCTION)):
        return
    name = yield from reader.span(_NAME)
    if not collector.can_call(name, marked=bool(opener)) or not (yield from reader.accept(">")):
        return
    collector.begin_call(name)
    collector.add_arguments("{")
    reader.claim()
    if (yield from _read_parameters(reader, collector, collector.tools.get(name))):
        collector.add_arguments("}")
        for tag in (_END_FUNCTION, CLOSE):
            if (yield from reader.next_is(tag)):
                reader.claim()


def _read_parameters(reader: Reader, collector: Collector, tool: Tool | None) -> Reading[bool]:
    """Reads a call's parameters, and returns False if they break off.

    The JSON then stays open, so that no client runs half a call.
    """
    separator = ""
    while (yield from reader.next_is(_PARAMETER)):
        key = yield from reader.span(_NAME)
        if not (yield from reader.accept(">")):
            return False
        collector.add_arguments(f"{separator}{encode(key)}: ")
        yield from _read_value(reader, collector, Parameter.of(tool, key))
        reader.claim()
        separator = ", "
    return bool((yield from reader.sees(_END_FUNCTION, CLOSE)))


def _read_value(reader: Reader, collector: Collector, parameter: Parameter) -> Reading[None]:
    if not (yield from reader.sees(*_VALUE_ENDS)):
        yield from reader.accept("\n")
    yield from parameter.read(reader, _VALUE_ENDS, collector.add_arguments)
    yield from reader.accept(*_VALUE_ENDS[:2])


def _grammar(lark: Lark, tools: ToolUse) -> dict[str, str]:
    no_tag = r"~/(?s:.*)(<\/parameter>|<parameter=|<\/function>)(?s:.*)/"
    value = lark.terminal(f"{ANY_TEXT} & {no_tag}")
    tags = xml_values.Tags(
        before_key=literal(f"\n{_PARAMETER}"),
        after_key=literal(">\n"),
        after_value=literal(_VALUE_ENDS[0]),
        text_and_end=lark.rule(f"{value} {literal(_VALUE_ENDS[0])}", lazy=True),
    )
    functions = one_of(
        f"{literal(tool.name + '>')} {xml_values.parameters_rule(lark, tool, tags)}"
        for tool in tools.tools
    )
    rest = lark.rule(rf'{functions} "\n{_END_FUNCTION}" "\n" {lark.marker(CLOSE)}')
    call = rf'"\n{_FUNCTION}" {rest}'
    more = f"({GAP} {lark.marker(OPEN)} {call})*" if tools.parallel else ""
    return {OPEN: f"{call} {more}", _FUNCTION: f"{rest} {more}"}


FORMAT = ToolFormat(
    names=("qwen3_coder", "qwen3_xml"),
    template_sign=_PARAMETER,
    openers=(OPEN, _FUNCTION),
    inner_markers=(CLOSE,),
    read=_read,
    grammar=_grammar,
)
