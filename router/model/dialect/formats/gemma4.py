"""Gemma 4: `<|tool_call>call:f{city:<|"|>Oslo<|"|>,days:2}<tool_call|>`.

The arguments are JSON but for two things: keys are bare, and a string lies unescaped between two
marks. Plain JSON is read too, and a grammar asks for it where only JSON can enforce a schema.
"""

import re
from dataclasses import replace

from kvrelay.internal.grammar.loosening import JsonSchema
from router.model.chat.plain_tools import with_text_after_calls
from router.model.dialect.collector import Collector
from router.model.dialect.formats import xml_values
from router.model.dialect.formats.format import ToolFormat
from router.model.dialect.formats.xml_values import Parameter
from router.model.dialect.json_text import copy_value, encode
from router.model.dialect.lark import Lark, literal, one_of
from router.model.dialect.reader import Reader, Reading, Sink
from router.model.dialect.schemas import OTHER_KEYS, arguments_schema, compilable
from router.requests.tools import Tool, ToolUse

_OPEN, _CLOSE, _QUOTE = "<|tool_call>", "<tool_call|>", '<|"|>'
_NAME = re.compile(r"[^{<\n]*")
_KEY = re.compile(r'[^:,{}\[\]<"]*')
_SCALAR = re.compile(r'[^,{}\[\]<"]*')
_PLAIN_KEY = re.compile(r"[\w.$-]+")
_NOTES = {"title", "description", "default", "examples"}  # keywords that limit nothing
_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties"}
_MAX_DEPTH = 4  # of lists and objects in Gemma's syntax, since each level compiles its schema
_ANY_TYPE = Parameter(types=frozenset(), choices=(), raw=False)


def _read(reader: Reader, collector: Collector) -> Reading[None]:
    yield from reader.accept(_OPEN)
    if not (yield from reader.next_is("call:")):
        return
    name = (yield from reader.span(_NAME)).strip()
    if not collector.can_call(name, marked=True) or (yield from reader.peek()) != "{":
        return
    collector.begin_call(name)
    yield from _copy_as_json(reader, collector.add_arguments)
    if (yield from reader.next_is(_CLOSE)):
        reader.claim()


def _copy_as_json(reader: Reader, sink: Sink) -> Reading[None]:
    """Passes an object on as it comes. If it breaks off, the JSON stays open."""
    brackets: list[str] = []  # that are open
    is_key = False
    while True:
        if mark := (yield from reader.next_is(*"{[]},:")):
            sink(f"{mark} " if mark in ",:" else mark)
            if mark in "{[":
                brackets.append(mark)
            elif mark in "]}":
                brackets.pop()
            is_key = mark in "{," and brackets[-1] == "{"
        elif (yield from reader.accept(_QUOTE)):
            sink('"')
            yield from reader.until((_QUOTE,), lambda text: sink(encode(text)[1:-1]))
            if (yield from reader.accept(_QUOTE)):
                sink('"')
        elif (yield from reader.peek()) == '"':
            yield from copy_value(reader, (), sink)
        elif word := (yield from reader.span(_KEY if is_key else _SCALAR)).strip():
            sink(encode(word) if is_key else _ANY_TYPE.to_json(word))
        else:
            return
        reader.claim()
        if not brackets:
            return


def _grammar(lark: Lark, tools: ToolUse) -> dict[str, str]:
    functions = (f"{literal(f'call:{t.name}')} {_arguments_rule(lark, t)}" for t in tools.tools)
    call = lark.rule(f"{one_of(functions)} {lark.marker(_CLOSE)}")
    return {_OPEN: f"{call} ({lark.marker(_OPEN)} {call})*" if tools.parallel else call}


def _arguments_rule(lark: Lark, tool: Tool, depth: int = 0) -> str:
    """Has the parameters in the alphabet's order, as the template lists and writes them."""
    whole = arguments_schema(tool)  # which refuses what it would in any other format
    schema = xml_values.root(tool)
    if schema and ("properties" not in schema or not OTHER_KEYS.isdisjoint(schema)):
        return lark.json(whole)
    required = xml_values.required_keys(schema)
    # From the last key back: the rules for this key and those after it, with a comma and without.
    later, first = "", '"}"'
    for key in sorted({*xml_values.properties(tool), *required}, key=str.lower, reverse=True):
        spelling = key if _PLAIN_KEY.fullmatch(key) else encode(key)
        pair = lark.rule(f"{literal(spelling + ':')} {_value_rule(lark, tool, key, depth)}")
        given = f'{pair} {later} "}}"'
        first = lark.rule(given if key in required else one_of([given, first]))
        later = lark.rule(f'("," {pair}){"" if key in required else "?"} {later}')
    return f'"{{" {first}'


def _value_rule(lark: Lark, tool: Tool, key: str, depth: int) -> str:
    parameter = Parameter.of(tool, key)
    quote = lark.marker(_QUOTE)
    if parameter.raw and parameter.choices:
        return one_of(
            f"{quote} {literal(each)} {quote}" if isinstance(each, str) else literal(encode(each))
            for each in parameter.choices
        )
    schema = xml_values.standalone(tool, key)
    if depth < _MAX_DEPTH and (rule := _nested_rule(lark, tool, schema, depth + 1)):
        return rule
    as_json = lark.json(compilable(schema, tool, fallback={}))
    if parameter.raw or not (parameter.types or tool.strict):
        return one_of([f"{quote} {lark.through(_QUOTE)}", as_json])
    return as_json


def _nested_rule(lark: Lark, tool: Tool, schema: JsonSchema, depth: int) -> str | None:
    """Returns the rule for a list or an object in Gemma's syntax, or None if it has more limits."""
    keywords = schema.keys() - _NOTES
    if schema.get("type") == "array" and keywords == {"type", "items"}:
        wrapper = replace(tool, parameters={"properties": {"item": schema["items"]}})
        item = lark.rule(_value_rule(lark, wrapper, "item", depth))
        return lark.rule(f'"[" ({item} ("," {item})*)? "]"')
    is_closed = schema.get("additionalProperties", False) is False and "properties" in schema
    if schema.get("type") == "object" and is_closed and keywords <= _OBJECT_KEYWORDS:
        return lark.rule(_arguments_rule(lark, replace(tool, parameters=schema), depth))
    return None


FORMAT = ToolFormat(
    names=("gemma4",),
    template_sign=_OPEN,
    openers=(_OPEN,),
    inner_markers=(_CLOSE, _QUOTE),
    read=_read,
    grammar=_grammar,
    # The template would write such text after the results, and end the turn that they belong to.
    history=with_text_after_calls,
)
