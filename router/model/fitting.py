"""Reshapes a chat for templates that refuse, or leave out, what clients send.

Every change stays where it is made, so that a chat's earlier turns keep their cached prefix.
"""

from collections.abc import Iterator, Sequence
from itertools import groupby

from router.requests.schema import Json

_NO_PARAMETERS: Json = {"type": "object", "properties": {}}


def with_one_system(messages: list[Json]) -> list[Json]:
    """Joins the system messages at the start into one, and gives later ones to the user."""
    count = next((i for i, each in enumerate(messages) if each["role"] != "system"), len(messages))
    return join_runs(messages[:count], "system") + without_system(messages[count:])


def without_system(messages: list[Json]) -> list[Json]:
    """Gives every system message to the user."""
    return [each | {"role": "user"} if each["role"] == "system" else each for each in messages]


def plainer_forms(variables: Json) -> Iterator[Json]:
    """Yields simpler variables for a template that has refused these. Each builds on the last."""
    steps = [
        ("messages", _without_runs),
        ("tools", _with_optional_fields),
        ("messages", _with_bridging_turns),
    ]
    for name, simplify in steps:
        if not variables[name]:
            continue
        simpler = simplify(variables[name])
        if simpler != variables[name]:
            variables = variables | {name: simpler}
            yield variables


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


def _with_bridging_turns(messages: list[Json]) -> list[Json]:
    """Puts an assistant's turn between a tool's result and a user, for Mistral's templates."""
    bridged: list[Json] = []
    for message in messages:
        if message["role"] == "user" and bridged and bridged[-1]["role"] == "tool":
            bridged.append({"role": "assistant", "content": "OK."})
        bridged.append(message)
    return bridged
