"""The tools that a model may call in one answer."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: dict[str, Any]  # a JSON schema
    strict: bool


@dataclass(frozen=True)
class ToolUse:
    """What the model may call. A tool chosen by name is alone here, required and not parallel."""

    tools: tuple[Tool, ...]
    required: bool
    parallel: bool
    narrowed: bool = False  # the prompt offers other tools too, which must not be called

    @property
    def enforced(self) -> bool:
        """Whether the request promises something that only a grammar can keep."""
        return self.required or self.narrowed or any(tool.strict for tool in self.tools)
