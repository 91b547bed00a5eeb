"""What a request says about tools, and what a parser finds."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: dict[str, Any]  # a JSON schema
    strict: bool


@dataclass(frozen=True)
class ToolUse:
    """A request for one tool by name is that tool alone, required and not parallel."""

    tools: tuple[Tool, ...]
    required: bool
    parallel: bool
    narrowed: bool = False  # the prompt offers other tools too, which must not be called

    @property
    def enforced(self) -> bool:
        """Whether the request promises something that only a grammar can keep."""
        return self.required or self.narrowed or any(tool.strict for tool in self.tools)


@dataclass(slots=True)
class CallDelta:
    """A call's arguments join to a JSON object, unless the model broke it or was cut off."""

    index: int
    id: str | None  # on a call's first delta only, like the name
    name: str | None
    arguments: str


@dataclass(slots=True)
class Parsed:
    reasoning: str = ""
    text: str = ""
    calls: list[CallDelta] = field(default_factory=list)
