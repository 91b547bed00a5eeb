"""How a model writes tool calls and reasoning: parsers to read them, grammars to enforce them."""

from router.model.dialect.dialect import Dialect, check_parsers
from router.model.dialect.parser import Parser
from router.model.dialect.types import CallDelta, Parsed, Tool, ToolUse

__all__ = ["CallDelta", "Dialect", "Parsed", "Parser", "Tool", "ToolUse", "check_parsers"]
