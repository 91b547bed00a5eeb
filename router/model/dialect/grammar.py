"""The grammar of a whole output: free reasoning, then calls or an answer."""

from router.model.dialect.formats.format import ToolFormat
from router.model.dialect.lark import ANY_TEXT, Lark, one_of
from router.model.dialect.reasoning import ReasoningState, ReasoningStyle
from router.requests.tools import ToolUse

# Text that does not begin as a bare call does: with an object, or a list of them.
_NOT_JSON = ANY_TEXT + r" & ~/\s*(\[\s*)?\{(?s:.*)/"
# Likewise, where a bare call begins with a name on a line of its own.
_NOT_NAMED = ANY_TEXT + r" & ~/\s*[A-Za-z0-9_.:\/-]+ *\n\s*\{(?s:.*)/"


def reasoning_rule(lark: Lark, style: ReasoningStyle, state: ReasoningState) -> str:
    rest = one_of(map(lark.through, style.closers)) + r" /\n{1,2}/?"
    if state is ReasoningState.OPEN:
        return rest
    return f"({one_of(map(lark.marker, style.openers))} {rest})?"


def calls_rule(lark: Lark, tool_format: ToolFormat, tools: ToolUse, answer: str | None) -> str:
    """Returns the rule for calls or, unless they are required, the answer.

    Without a grammar for the answer, it is any text.
    """
    following = tool_format.grammar(lark, tools)
    bare = [following.pop("")] if "" in following else []
    marked = [f"{lark.marker(opener)} {rest}" for opener, rest in following.items()]
    if tools.required:
        return one_of(marked + bare)
    if tool_format.framed_answer:
        return one_of([*marked, tool_format.framed_answer(lark, answer)])
    if answer is not None:
        return one_of([*marked, lark.grammar(answer)])
    not_a_call = _NOT_NAMED if tool_format.bare_name else _NOT_JSON
    text = lark.terminal(not_a_call if bare else ANY_TEXT)
    after_text = [f"{lark.through(opener, text)} {rest}" for opener, rest in following.items()]
    return one_of([*after_text, *bare, text]) + "?"
