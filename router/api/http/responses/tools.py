"""The Responses API's tools as plain functions, which is all that chat templates know."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from router.api.http.base.unsupported import hosted_tool
from router.errors import InvalidRequest
from router.requests.chat import read_arguments
from router.requests.schema import Json

_CLIENT_TYPES = ("function", "custom", "namespace")
_ONE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


@dataclass(frozen=True)
class ClientTool:
    """A tool that the client runs: a function, or a custom tool, whose input is free text."""

    fields: Json
    namespace: str | None = None

    @property
    def name(self) -> str:
        """The name that the model calls it by."""
        return flat_name(self.fields | {"namespace": self.namespace})

    @property
    def is_custom(self) -> bool:
        return self.fields.get("type") == "custom"

    def as_function(self) -> Json:
        function = self.fields | {"name": self.name}
        if not self.is_custom:
            return function
        lines = [self.fields.get("description")]
        match self.fields:
            case {"format": {"syntax": str(syntax), "definition": str(definition)}}:
                lines += [f"The input follows this {syntax} grammar:", definition]
        description = "\n".join(line for line in lines if isinstance(line, str))
        return function | {"description": description, "parameters": _ONE_TEXT}

    def call_fields(self, arguments: str) -> Json:
        """Returns the fields of the output item for a call of this tool."""
        fields = {"name": self.fields["name"]}
        if self.namespace:
            fields["namespace"] = self.namespace
        if not self.is_custom:
            return fields | {"type": "function_call", "arguments": arguments}
        text = read_arguments(arguments).get("input")
        text = text if isinstance(text, str) else arguments  # the client can tell the model why not
        return fields | {"type": "custom_tool_call", "input": text}


def client_tools(tools: Iterable[object], namespace: str | None = None) -> Iterator[ClientTool]:
    """Yields the tools that the client runs. Hosted ones, such as web search, are left out."""
    for tool in tools:
        match tool:
            case {"type": "function" | "custom"} if isinstance(tool, dict):
                yield ClientTool(tool, namespace or tool.get("namespace"))
            case {"type": "namespace", "name": str(name), "tools": list(members)}:
                yield from client_tools(members, name)


def refuse_required_hosted_tool(tools: list[Json], choice: str | Json) -> None:
    """Refuses a request that needs a hosted tool. One that only offers it passes."""
    among: list[Any] = tools
    match choice:
        case {"type": "allowed_tools", "mode": "required", "tools": list(allowed)}:
            among = allowed
        case {"type": str(kind)} if kind not in (*_CLIENT_TYPES, "allowed_tools"):
            raise hosted_tool(kind)
        case _ if choice != "required":
            return
    kinds = [tool.get("type") for tool in among if isinstance(tool, dict)]
    # No client offers a search of its own files idly, so a function's call is no substitute.
    if "file_search" in kinds:
        raise hosted_tool("file_search")
    if kinds and not any(kind in _CLIENT_TYPES for kind in kinds):
        raise hosted_tool(kinds[0])


def flat_name(named: Json) -> str:
    """Returns the name that the model calls a tool by, from the tool, a call or a choice."""
    name = named.get("name")
    namespace = named.get("namespace") or ""
    if not (isinstance(name, str) and isinstance(namespace, str) and len(namespace) <= 256):
        raise InvalidRequest("A tool needs a name, and its namespace should be a short string.")
    return f"{namespace.rstrip('_')}__{name}" if namespace else name
