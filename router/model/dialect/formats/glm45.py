"""GLM-4.5 on: `<tool_call>f<arg_key>key</arg_key><arg_value>value</arg_value></tool_call>`.

Some models begin a new line before each pair of tags.
"""

import re

from router.model.dialect.collector import Collector
from router.model.dialect.formats import xml_values
from router.model.dialect.formats.format import ToolFormat
from router.model.dialect.formats.hermes import CLOSE, OPEN
from router.model.dialect.formats.xml_values import Parameter
from router.model.dialect.json_text import encode
from router.model.dialect.lark import GAP, Lark, literal, one_of
from router.model.dialect.reader import Reader, Reading
from router.requests.tools import ToolUse

_KEY, _END_KEY = "<arg_key>", "</arg_key>"
_VALUE, _END_VALUE = "<arg_value>", "</arg_value>"
_NAME = re.compile(r"[^<>\n]*")


def _read(reader: Reader, collector: Collector) -> Reading[None]:
    yield from reader.accept(OPEN)
    yield from reader.space()
    name = (yield from reader.span(_NAME)).strip()
    yield from reader.space()
    if not collector.can_call(name, marked=True) or not (yield from reader.sees(_KEY, CLOSE)):
        return
    collector.begin_call(name)
    collector.add_arguments("{")
    reader.claim()
    # If the call breaks off, its JSON stays open, so that no client runs half of it.
    separator = ""
    while (yield from reader.next_is(_KEY)):
        key = yield from reader.span(_NAME)
        if not (yield from reader.accept(_END_KEY)) or not (yield from reader.next_is(_VALUE)):
            return
        collector.add_arguments(f"{separator}{encode(key)}: ")
        parameter = Parameter.of(collector.tools.get(name), key)
        yield from parameter.read(reader, (_END_VALUE,), collector.add_arguments)
        yield from reader.accept(_END_VALUE)
        reader.claim()
        separator = ", "
    if (yield from reader.accept(CLOSE)):
        collector.add_arguments("}")
        reader.claim()


def _grammar(lark: Lark, tools: ToolUse) -> dict[str, str]:
    tags = xml_values.Tags(
        before_key=f"{GAP} {lark.marker(_KEY)}",
        after_key=f"{lark.marker(_END_KEY)} {GAP} {lark.marker(_VALUE)}",
        after_value=lark.marker(_END_VALUE),
        text_and_end=lark.rule(lark.through(_END_VALUE)),
    )
    functions = one_of(
        f"{literal(tool.name)} {xml_values.parameters_rule(lark, tool, tags)}"
        for tool in tools.tools
    )
    call = lark.rule(f"{functions} {GAP} {lark.marker(CLOSE)}")
    return {OPEN: f"{call} ({GAP} {lark.marker(OPEN)} {call})*" if tools.parallel else call}


FORMAT = ToolFormat(
    names=("glm45", "glm47"),
    template_sign=_KEY,
    openers=(OPEN,),
    inner_markers=(CLOSE, _KEY, _END_KEY, _VALUE, _END_VALUE),
    read=_read,
    grammar=_grammar,
)
