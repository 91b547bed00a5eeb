"""GLM-4-0414: a turn that has the tool's name on its first line, and then the arguments.

`<|assistant|>` begins a further turn, and so a further call.
"""

import re

from router.model.dialect.collector import Collector
from router.model.dialect.formats.format import ToolFormat
from router.model.dialect.json_text import copy_value, encode
from router.model.dialect.lark import Lark, literal, one_of
from router.model.dialect.reader import Reader, Reading
from router.model.dialect.schemas import arguments_schema
from router.requests.schema import Json
from router.requests.tools import ToolUse

_TURN = "<|assistant|>"
# ASCII, or the first clause of a Chinese answer would be held back as a possible name.
_NAME = re.compile(r"[\w.:/-]*", re.ASCII)
_BLANKS = re.compile(r" *")


def _read(reader: Reader, collector: Collector) -> Reading[None]:
    opener = yield from reader.accept(_TURN)
    name = yield from reader.span(_NAME)
    if not collector.can_call(name, marked=bool(opener)):
        return
    yield from reader.span(_BLANKS)
    if not (yield from reader.accept("\n")):
        return
    yield from reader.space()
    if (yield from reader.peek()) == "{":
        collector.begin_call(name)
        yield from copy_value(reader, (_TURN,), collector.add_arguments)
        reader.claim()


def _grammar(lark: Lark, tools: ToolUse) -> dict[str, str]:
    each = (rf"{literal(t.name)} / ?\n/ {lark.json(arguments_schema(t))}" for t in tools.tools)
    call = lark.rule(one_of(each))
    calls = f"{call} ({lark.marker(_TURN)} {call})*" if tools.parallel else call
    return {_TURN: calls, "": calls}


def _as_turns(message: Json) -> list[Json]:
    """Gives each call a turn with its name as `metadata`, and a result the role `observation`."""
    if message["role"] == "tool":
        return [{"role": "observation", "content": message["content"]}]
    functions = [call["function"] for call in message.get("tool_calls", ())]
    if not functions:
        return [message]
    said = [{"role": "assistant", "content": message["content"]}] if message["content"] else []
    return said + [
        {"role": "assistant", "metadata": each["name"], "content": encode(each["arguments"])}
        for each in functions
    ]


FORMAT = ToolFormat(
    names=("glm4",),
    template_sign='get("metadata"',
    openers=(_TURN,),
    bare_name=True,
    read=_read,
    grammar=_grammar,
    history=lambda messages: [turn for message in messages for turn in _as_turns(message)],
)
