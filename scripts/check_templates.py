"""Has each chat template render a tool round trip, and reads the call and the thought back.

Templates belong to their models, so none is kept here. llama.cpp has many, in models/templates.
"""

import argparse
import sys
from pathlib import Path

from router.errors import InvalidRequest
from router.model.dialect.json_text import decode
from router.model.served_model import Model
from router.requests.chat import Chat
from router.requests.schema import Json
from router.settings import RouterSettings

_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
_THOUGHT = "The tables will know."
_RESULT = "High water is at noon."
_ARGUMENTS = {"days": 2, "metric": True, "port": 'The "old" quay', "via": ["Cobh", {"km": 1.5}]}
_TYPES = {"days": "integer", "metric": "boolean", "port": "string", "via": "array"}
_PARAMETERS = {"type": "object", "properties": {k: {"type": v} for k, v in _TYPES.items()}}
_TOOL = {"function": {"name": "get_tide", "description": "Gives tides.", "parameters": _PARAMETERS}}
_CALL = {"id": "abcdefghi", "function": {"name": "get_tide", "arguments": _ARGUMENTS}}
_MESSAGES: list[Json] = [
    {"role": "user", "content": "When is high water?"},
    {"role": "assistant", "reasoning": _THOUGHT, "tool_calls": [_CALL]},
    {"role": "tool", "tool_call_id": "abcdefghi", "content": _RESULT},
]


def check(template: Path) -> tuple[bool, str]:
    """Returns whether the round trip holds, and what was found."""
    model = Model.load(RouterSettings(model=_TOKENIZER, chat_template=str(template)))
    chats = [
        Chat.parse({"messages": messages, "tools": [_TOOL], "reasoning_effort": "low"})
        for messages in (_MESSAGES[:1], _MESSAGES)
    ]
    try:
        prompt, whole = (model.render(model.dialect, chat) for chat in chats)
    except InvalidRequest as error:
        return False, str(error)
    # What follows the first prompt is the model's output, and then the tool's result.
    pairs = enumerate(zip(prompt, whole, strict=False))
    start = next((at for at, (a, b) in pairs if a != b), len(prompt))
    output, found, _ = whole[start:].partition(_RESULT)
    parser = model.dialect.parser(prompt, chats[0].tool_use(), constrained=False)
    assert parser
    pieces = [*map(parser.push, output), parser.flush()]
    thought = "".join(piece.reasoning for piece in pieces)
    deltas = [delta for piece in pieces for delta in piece.calls]
    names = [delta.name for delta in deltas if delta.name]
    arguments = "".join(delta.arguments for delta in deltas)
    has_call = names == ["get_tide"] and decode(arguments) == _ARGUMENTS
    passed = bool(found) and has_call and thought == (_THOUGHT if _THOUGHT in whole else "")
    parser_name = model.dialect.tool_format.names[0]
    return passed, f"{parser_name}: thought {thought!r}, calls {names} {arguments}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("templates", nargs="+", type=Path)
    failures = 0
    for template in parser.parse_args().templates:
        passed, found = check(template)
        failures += not passed
        print(f"{'ok  ' if passed else 'FAIL'} {template.name}, {found}")
    sys.exit(failures > 0)


if __name__ == "__main__":
    main()
