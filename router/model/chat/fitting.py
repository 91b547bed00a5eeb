"""Reshapes a chat for templates that refuse, or leave out, what clients send.

Every change stays where it is made, so that a chat's earlier turns keep their cached prefix.
"""

from collections.abc import Callable, Sequence
from itertools import groupby

from router.model.chat.contents import Content
from router.model.chat.plain_tools import (
    spell_out_calls,
    spell_out_results,
    spell_out_tools,
    with_text_after_calls,
)
from router.requests.schema import Json

Step = Callable[[Json], Json]  # from a template's variables to reshaped ones

_NO_PARAMETERS: Json = {"type": "object", "properties": {}}


def with_one_system(messages: list[Json]) -> list[Json]:
    """Joins the system messages at the start into one, and gives later ones to the user."""
    count = _leading_system_count(messages)
    return join_runs(messages[:count], "system") + without_system(messages[count:])


def without_system(messages: list[Json]) -> list[Json]:
    """Gives every system message to the user."""
    return [each | {"role": "user"} if each["role"] == "system" else each for each in messages]


def join_runs(messages: Sequence[Json], *roles: str) -> list[Json]:
    """Joins neighbours that share one of these roles into one message."""
    joined: list[Json] = []
    for role, group in groupby(messages, lambda message: message["role"]):
        run = list(group)
        joined += [_join(run)] if role in roles else run
    return joined


def _join(run: list[Json]) -> Json:
    message = dict(run[0])
    for name in ("content", "reasoning", "reasoning_content"):
        if texts := [each[name] for each in run if each.get(name)]:
            message[name] = "\n\n".join(texts)
    if calls := [call for each in run for call in each.get("tool_calls", ())]:
        message["tool_calls"] = calls
    return message


def with_plain_tools(variables: Json) -> Json:
    """Writes the tools, calls and results into the messages."""
    messages = spell_out_tools(variables["messages"], variables["tools"])
    return variables | {"messages": messages, "tools": None}


def _on(name: str, reshape: Callable[[list[Json]], list[Json]]) -> Step:
    def step(variables: Json) -> Json:
        return variables | {name: reshape(variables[name])} if variables[name] else variables

    return step


def _without_runs(messages: list[Json]) -> list[Json]:
    return join_runs(messages, "user", "assistant")


def _with_optional_fields(tools: list[Json]) -> list[Json]:
    """Adds the fields that are optional to clients, and that some templates read unasked."""
    completed = []
    for tool in tools:
        function = dict(tool["function"])
        function.setdefault("description", "")
        function["parameters"] = _NO_PARAMETERS | function.get("parameters", {})
        completed.append(tool | {"function": function})
    return completed


def _with_plain_types(tools: list[Json]) -> list[Json]:
    """Gives every parameter a description, and a `type` that is one name."""
    return [
        tool | {"function": function | {"parameters": _plainly_typed(function["parameters"])}}
        for tool in tools
        for function in [tool["function"]]
    ]


def _plainly_typed(schema: object) -> Json:
    plain = dict(schema) if isinstance(schema, dict) else {}
    names = _type_names(plain)
    plain["type"] = next((name for name in names if name != "null"), "string")
    if isinstance(schema, dict) and isinstance(schema.get("type"), list):
        plain.setdefault("anyOf", [{"type": name} for name in names])
    if isinstance(properties := plain.get("properties"), dict):
        plain["properties"] = {
            key: {"description": ""} | _plainly_typed(each) for key, each in properties.items()
        }
    if plain["type"] == "array":
        plain["items"] = _plainly_typed(plain.get("items"))
    return plain


def _type_names(schema: object) -> list[str]:
    match schema:
        case {"type": str(name)}:
            return [name]
        case {"type": list(names)}:
            return [name for name in names if isinstance(name, str)]
        case {"anyOf": list(options)} | {"oneOf": list(options)}:
            return [name for option in options for name in _type_names(option)]
        case {"properties": _} | {"$ref": _}:
            return ["object"]
    return []


def _without_empty_answers(messages: list[Json]) -> list[Json]:
    kept = [
        each
        for each in messages
        if each["role"] != "assistant" or each["content"].strip() or each.get("tool_calls")
    ]
    return _without_runs(kept or messages)


def _with_user_first(messages: list[Json]) -> list[Json]:
    """Has the user greet an assistant that speaks first, or that has only a system message."""
    first = _leading_system_count(messages)
    if first < len(messages) and messages[first]["role"] == "user":
        return messages
    return [*messages[:first], {"role": "user", "content": "Hello."}, *messages[first:]]


def _with_bridging_turns(messages: list[Json]) -> list[Json]:
    """Puts an assistant's turn between a tool's result and a user, for Mistral's templates."""
    bridged: list[Json] = []
    for message in messages:
        if message["role"] == "user" and bridged and bridged[-1]["role"] == "tool":
            bridged.append({"role": "assistant", "content": "OK."})
        bridged.append(message)
    return bridged


def _with_empty_reasoning(messages: list[Json]) -> list[Json]:
    empty = {"reasoning": "", "reasoning_content": ""}
    return [empty | each if each["role"] == "assistant" else each for each in messages]


def _with_tool_list(variables: Json) -> Json:
    return variables | {"tools": variables["tools"] or []}


def _with_plain_history(messages: list[Json]) -> list[Json]:
    return _without_runs(spell_out_tools(messages, None))


def _with_system_in_last_user(messages: list[Json]) -> list[Json]:
    """Puts the opening system text where Mistral Nemo's template has it when the user speaks last.

    The prompt for a tool's result then extends the one that led to the call.
    """
    count = _leading_system_count(messages)
    rest = without_system(messages[count:])
    users = [at for at, each in enumerate(rest) if each["role"] == "user"]
    if not users:
        return without_system(messages)
    rest[users[-1]] = _join([*messages[:count], rest[users[-1]]]) | {"role": "user"}
    return rest


def _with_text_before_calls(messages: list[Json]) -> list[Json]:
    """Gives the text beside a call a turn of its own."""
    apart = []
    for message in messages:
        if message.get("tool_calls") and message["content"].strip():
            apart.append({"role": "assistant", "content": message["content"]})
            apart.append(message | {"content": ""})
        else:
            apart.append(message)
    return apart


def _leading_system_count(messages: list[Json]) -> int:
    return next((i for i, each in enumerate(messages) if each["role"] != "system"), len(messages))


# For a template that refuses a chat. Each step builds on those before it, until one is accepted.
PLAINER_STEPS: tuple[Step, ...] = (
    _with_tool_list,
    _on("messages", _without_runs),
    _on("tools", _with_optional_fields),
    _on("messages", _without_empty_answers),
    _on("messages", _with_user_first),
    _on("messages", _with_bridging_turns),
    _on("tools", _with_plain_types),
    _on("messages", _with_empty_reasoning),
)
# For one that refuses all of those. These lose the model's own format for tools.
LAST_STEPS: tuple[Step, ...] = (_on("messages", _with_plain_history), with_plain_tools)
# For a template that leaves a kind of text out. A step is kept only if it helps.
MENDING_STEPS: tuple[tuple[Content, Step], ...] = (
    (Content.ANSWER, _on("messages", _with_user_first)),
    (Content.ANSWER, _on("messages", _without_runs)),
    (Content.USER, _on("messages", _without_runs)),
    (Content.TOOL, with_plain_tools),
    (Content.CALL, _on("messages", spell_out_calls)),
    (Content.CALL, _on("messages", _with_plain_history)),
    (Content.RESULT, _on("messages", spell_out_results)),
    (Content.BESIDE_CALL, _on("messages", _with_text_before_calls)),
    (Content.BESIDE_CALL, _on("messages", with_text_after_calls)),
    (Content.BESIDE_CALL, _on("messages", spell_out_calls)),
    (Content.SYSTEM, _on("messages", _with_system_in_last_user)),
)
