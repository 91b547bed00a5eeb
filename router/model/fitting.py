"""Reshapes a chat for templates that refuse, or leave out, what clients send.

Every change stays where it is made, so that a chat's earlier turns keep their cached prefix.
"""

from collections.abc import Iterator, Sequence
from itertools import groupby

from router.requests.schema import Json

_NO_PARAMETERS: Json = {"type": "object", "properties": {}}


def with_one_system(messages: list[Json]) -> list[Json]:
    """The system messages at the start become one, and later ones become the user's."""
    count = next((i for i, each in enumerate(messages) if each["role"] != "system"), len(messages))
    return join_runs(messages[:count], "system") + without_system(messages[count:])


def without_system(messages: list[Json]) -> list[Json]:
    return [each | {"role": "user"} if each["role"] == "system" else each for each in messages]


def plainer_forms(variables: Json) -> Iterator[Json]:
    """For a template that has refused these variables. Each form builds on the last."""
    for name, mend in (
        ("messages", _without_runs),
        ("tools", _with_optional_fields),
        ("messages", _with_bridging_turns),
    ):
        if variables[name] and (mended := mend(variables[name])) != variables[name]:
            yield (variables := variables | {name: mended})


def join_runs(messages: Sequence[Json], *roles: str) -> list[Json]:
    """Neighbours that share one of these roles become one message."""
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
    """With the fields that are optional to clients, and that some templates read unasked."""
    completed = []
    for tool in tools:
        function = dict(tool["function"])
        function.setdefault("description", "")
        function["parameters"] = _NO_PARAMETERS | function.get("parameters", {})
        completed.append(tool | {"function": function})
    return completed


def _with_bridging_turns(messages: list[Json]) -> list[Json]:
    """To Mistral's templates, only words of the assistant may stand between a result and a user."""
    bridged: list[Json] = []
    for message in messages:
        if message["role"] == "user" and bridged and bridged[-1]["role"] == "tool":
            bridged.append({"role": "assistant", "content": "OK."})
        bridged.append(message)
    return bridged
