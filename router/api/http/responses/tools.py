"""The Responses API's tools as plain functions, which is all that chat templates know."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from router.errors import InvalidRequest
from router.requests.chat import read_arguments
from router.requests.schema import Json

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


def flat_name(named: Json) -> str:
    """Returns the name that the model calls a tool by, from the tool, a call or a choice."""
    name = named.get("name")
    namespace = named.get("namespace") or ""
    if not (isinstance(name, str) and isinstance(namespace, str) and len(namespace) <= 256):
        raise InvalidRequest("A tool needs a name, and its namespace should be a short string.")
    return f"{namespace.rstrip('_')}__{name}" if namespace else name
