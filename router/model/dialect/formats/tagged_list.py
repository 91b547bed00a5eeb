"""One JSON list of all calls between two tags: `<tool_calls>[{"name": "f", ...}]</tool_calls>`."""

from router.model.dialect.collector import Collector
from router.model.dialect.formats.format import ToolFormat
from router.model.dialect.formats.json_calls import list_rule, read_calls
from router.model.dialect.lark import GAP, Lark
from router.model.dialect.reader import Reader, Reading
from router.requests.tools import ToolUse


def _between(opener: str, closer: str, name: str) -> ToolFormat:
    def read(reader: Reader, collector: Collector) -> Reading[None]:
        yield from reader.accept(opener)
        called = yield from read_calls(reader, collector, (opener, closer), marked=True)
        if called and (yield from reader.next_is(closer)):
            reader.claim()

    def grammar(lark: Lark, tools: ToolUse) -> dict[str, str]:
        return {opener: f"{GAP} {list_rule(lark, tools)} {GAP} {lark.marker(closer)}"}

    return ToolFormat(
        names=(name,),
        template_sign=opener,
        openers=(opener,),
        inner_markers=(closer,),
        read=read,
        grammar=grammar,
    )


HUNYUAN = _between("<tool_calls>", "</tool_calls>", "hunyuan_a13b")
NEMOTRON = _between("<TOOLCALL>", "</TOOLCALL>", "nemotron_json")
