"""One JSON list of all calls between two tags: `<tool_calls>[{"name": "f", ...}]</tool_calls>`."""

from functools import partial

from router.model.dialect.formats.format import ToolFormat
from router.model.dialect.formats.json_calls import list_rule, read_tagged
from router.model.dialect.lark import GAP, Lark
from router.requests.tools import ToolUse


def _between(opener: str, closer: str, name: str) -> ToolFormat:
    def grammar(lark: Lark, tools: ToolUse) -> dict[str, str]:
        return {opener: f"{GAP} {list_rule(lark, tools)} {GAP} {lark.marker(closer)}"}

    return ToolFormat(
        names=(name,),
        template_sign=opener,
        openers=(opener,),
        inner_markers=(closer,),
        read=partial(read_tagged, opener, closer),
        grammar=grammar,
    )


HUNYUAN = _between("<tool_calls>", "</tool_calls>", "hunyuan_a13b")
NEMOTRON = _between("<TOOLCALL>", "</TOOLCALL>", "nemotron_json")
