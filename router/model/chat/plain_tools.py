"""Writes tools, calls and results into the messages, for a template that would leave them out."""

import json
from itertools import groupby

from router.requests.schema import Json

# The format is Hermes', which is also what such a model's answer is parsed as.
_OFFER = """You can call these functions:
<tools>
{tools}
</tools>
Write each call as:
<tool_call>
{{"name": "the function's name", "arguments": {{"a parameter": "its value"}}}}
</tool_call>"""


def spell_out_tools(messages: list[Json], tools: list[Json] | None) -> list[Json]:
    plain = spell_out_results(spell_out_calls(messages))
    if tools:
        # Into whichever message is first, since not every template takes a system message.
        lines = (json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        offer = _OFFER.format(tools="\n".join(lines))
        plain[0] = plain[0] | {"content": f"{offer}\n\n{plain[0]['content']}"}
    return plain


def spell_out_calls(messages: list[Json]) -> list[Json]:
    return list(map(_with_calls_in_content, messages))


def spell_out_results(messages: list[Json]) -> list[Json]:
    plain: list[Json] = []
    for are_results, run in groupby(messages, lambda message: message["role"] == "tool"):
        if are_results:
            # Many templates insist that roles alternate, so a run of results is one turn.
            results = (f"<tool_response>\n{each['content']}\n</tool_response>" for each in run)
            plain.append({"role": "user", "content": "\n".join(results)})
        else:
            plain += run
    return plain


def with_text_after_calls(messages: list[Json]) -> list[Json]:
    """Quotes the text beside a call in its result, for a template that has no place for it."""
    moved = []
    quotes: list[str] = []
    for message in messages:
        if not message.get("tool_calls"):
            moved.append(message | {"content": "\n".join([*quotes, message["content"]])})
            quotes.clear()
            continue
        if message["content"].strip():
            quotes.append(f"[With this call, the assistant said: {message['content']}]")
        moved.append(message | {"content": ""})
    return moved


def _with_calls_in_content(message: Json) -> Json:
    rest = dict(message)
    calls = [json.dumps(c["function"], ensure_ascii=False) for c in rest.pop("tool_calls", ())]
    lines = [message["content"], *(f"<tool_call>\n{call}\n</tool_call>" for call in calls)]
    return rest | {"content": "\n".join(filter(None, lines))}
