"""gpt-oss's Harmony, in which a reply is a series of messages, each with a header.

    <|channel|>analysis<|message|>a thought<|end|>
    <|start|>assistant<|channel|>commentary to=functions.f <|constrain|>json<|message|>{...}<|call|>
    <|start|>assistant<|channel|>final<|message|>the answer<|return|>

The recipient may also come before the channel. `<|call|>` and `<|return|>` end the reply.
"""

import re

from router.model.dialect.collector import Collector
from router.model.dialect.formats.format import ToolFormat
from router.model.dialect.json_text import copy_value
from router.model.dialect.lark import ANY_TEXT, Lark, literal, one_of
from router.model.dialect.reader import Reader, Reading
from router.model.dialect.schemas import arguments_schema
from router.requests.schema import Json
from router.requests.tools import ToolUse

_START, _CHANNEL, _CONSTRAIN = "<|start|>assistant", "<|channel|>", "<|constrain|>"
_MESSAGE = "<|message|>"
_ENDS = ("<|end|>", "<|call|>", "<|return|>")
_BODY_ENDS = (*_ENDS, _START, _CHANNEL)  # the last two, where the model forgot the others
_HEADER_WORDS = re.compile(r"[\w .:=/-]*")
_RECIPIENT = re.compile(r"\bto=(?:functions\.)?(\S+)")


def _read(reader: Reader, collector: Collector) -> Reading[None]:
    """Reads one message."""
    header = yield from _read_header(reader)
    if header is None:
        return
    recipient = _RECIPIENT.search(header)
    name = recipient[1] if recipient and collector.tools else ""
    if name:
        yield from reader.space()
    if collector.can_call(name, marked=True) and (yield from reader.peek()) == "{":
        collector.begin_call(name)
        yield from copy_value(reader, _BODY_ENDS, collector.add_arguments)
    else:
        buffer = collector.thoughts if "analysis" in header.split() else collector.text
        buffer.begin_paragraph()
        yield from reader.until(_BODY_ENDS, buffer.add)
    yield from reader.accept(*_ENDS)
    reader.claim()


def _read_header(reader: Reader) -> Reading[str | None]:
    """Reads up to a message's body, and returns the header's words. None if it is no header."""
    words = [(yield from reader.span(_HEADER_WORDS))]
    while (yield from reader.accept(_START, _CHANNEL, _CONSTRAIN)):
        words.append((yield from reader.span(_HEADER_WORDS)))
    if (yield from reader.accept(_MESSAGE)):
        return " ".join(words)
    if len(words) > 1 and not (yield from reader.peek()):
        reader.claim()  # the reply was cut off, and half a header is no text
    return None


def _grammar(lark: Lark, tools: ToolUse) -> dict[str, str]:
    """A reply has one call at most, since the model stops after it."""
    kind = lark.rule(f'(" " {lark.marker(_CONSTRAIN)}? "json")? {lark.marker(_MESSAGE)}')
    calls = (f"{literal(t.name)} {kind} {lark.json(arguments_schema(t))}" for t in tools.tools)
    call = lark.rule(f'"commentary to=functions." {one_of(calls)}')
    return {_CHANNEL: call, _START: f"{lark.marker(_CHANNEL)} {call}"}


def _answer_rule(lark: Lark, answer: str | None) -> str:
    no_header = r"~/(?s:.*)<\|(start|channel)\|>(?s:.*)/"
    body = lark.grammar(answer) if answer else f"{lark.terminal(f'{ANY_TEXT} & {no_header}')}?"
    return f"({lark.marker(_START)})? {lark.marker(f'{_CHANNEL}final{_MESSAGE}')} {body}"


def _history(messages: list[Json]) -> list[Json]:
    """Gives each call a turn of its own, before its result: the template shows only the first."""
    turns: list[Json] = []
    waiting: list[Json] = []  # calls whose results have not come yet
    for message in messages:
        if message["role"] == "tool" and waiting:
            ids = [turn["tool_calls"][0].get("id") for turn in waiting]
            own = message.get("tool_call_id")
            turns.append(waiting.pop(ids.index(own) if own in ids else 0))
        else:
            turns += waiting
            waiting = []
        if not (calls := message.get("tool_calls")):
            turns.append(message)
            continue
        waiting = [{"role": "assistant", "content": "", "tool_calls": [call]} for call in calls]
        text = message.get("content")
        thought = message.get("reasoning") or message.get("thinking")
        if text and thought:  # the template takes only one of them beside a call
            turns.append({"role": "assistant", "content": text})
        waiting[0] |= {"thinking": thought} if thought else {"content": text or ""}
    return turns + waiting


FORMAT = ToolFormat(
    names=("openai",),
    template_sign=_CHANNEL,
    openers=(_START, _CHANNEL),
    bare=("to=",),
    inner_markers=(_CONSTRAIN, _MESSAGE, *_ENDS),
    read=_read,
    grammar=_grammar,
    framed_answer=_answer_rule,
    history=_history,
)
