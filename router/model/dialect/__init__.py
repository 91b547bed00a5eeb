"""How a model writes tool calls and reasoning: parsers to read them, grammars to enforce them."""

from router.model.dialect.dialect import Dialect, check_parsers
from router.model.dialect.parsed import CallDelta, Parsed
from router.model.dialect.parser import Parser

__all__ = ["CallDelta", "Dialect", "Parsed", "Parser", "check_parsers"]
