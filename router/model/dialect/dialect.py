"""One model's way of writing tool calls and reasoning."""

from collections.abc import Sequence
from typing import TypeVar

from kvrelay.internal.errors import SetupError
from router.model.dialect import call_ids
from router.model.dialect.collector import Collector
from router.model.dialect.formats import FORMATS, hermes
from router.model.dialect.formats.format import ToolFormat
from router.model.dialect.grammar import calls_rule, reasoning_rule
from router.model.dialect.history import Message, adapt, with_thought_in_content
from router.model.dialect.lark import Lark, marker_parts
from router.model.dialect.parser import Parser
from router.model.dialect.reasoning import STYLES, ReasoningState, ReasoningStyle
from router.model.tokenizer import Tokenizer
from router.requests.tools import ToolUse

_Kind = TypeVar("_Kind", ToolFormat, ReasoningStyle)


class Dialect:
    def __init__(
        self,
        tool_format: ToolFormat,
        reasoning: ReasoningStyle | None,
        template: str,
        tokenizer: Tokenizer,
    ) -> None:
        self._template = template
        self._tokenizer = tokenizer
        self.tool_format = tool_format
        self.reasoning = reasoning
        markers = tool_format.openers + tool_format.inner_markers
        if reasoning:
            markers += reasoning.openers + reasoning.closers
        # Those that an assistant's past text may hold. With a header's, it could forge any turn.
        self.markers = () if tool_format.framed_answer else markers
        parts = (part for marker in markers for part in marker_parts(marker))
        ids = {part: id_ for part in parts if (id_ := tokenizer.token_id(part)) is not None}
        self._hidden = tuple(marker for marker in ids if ids[marker] in tokenizer.special_ids)
        # The special tokens that must be spelled out for a parser, which keeps them from the text.
        self.marker_ids = frozenset(ids[marker] for marker in self._hidden)
        # To llguidance an added token in angle brackets is special too, and matches no text.
        self._marker_tokens = {
            marker: id_
            for marker, id_ in ids.items()
            if marker in self._hidden or (marker.startswith("<") and marker.endswith(">"))
        }

    @classmethod
    def detect(
        cls,
        template_source: str | None,
        tokenizer: Tokenizer,
        tool_parser: str | None,
        reasoning_parser: str | None,
    ) -> "Dialect":
        """Picks the parsers that are named, or else those that the chat template shows."""
        template = template_source or ""
        tool_format = _choose(FORMATS, template, tool_parser, "--tool-call-parser") or hermes.FORMAT
        if reasoning_parser == "none":
            return cls(tool_format, None, template, tokenizer)
        reasoning = _choose(STYLES, template, reasoning_parser, "--reasoning-parser")
        return cls(tool_format, reasoning, template, tokenizer)

    def with_format(self, tool_format: ToolFormat) -> "Dialect":
        return Dialect(tool_format, self.reasoning, self._template, self._tokenizer)

    def parser(
        self, prompt_tail: str, tools: ToolUse | None, *, constrained: bool
    ) -> Parser | None:
        """Returns a parser for one answer, or None if there is nothing to parse.

        `constrained` says that the answer has a response format.
        """
        state = self._reasoning_state(prompt_tail)
        is_framed = self.tool_format.framed_answer is not None
        if tools is None and state is ReasoningState.OVER and not is_framed:
            return None
        new_id = call_ids.new_short if self.tool_format.short_ids else call_ids.new
        inner = () if is_framed else self.tool_format.inner_markers
        return Parser(
            Collector(tools, self._hidden, inner, new_id, has_reasoning=self.reasoning is not None),
            self.reasoning,
            state,
            self.tool_format if tools or is_framed else None,
            constrained=constrained and not (tools and tools.required),
        )

    def grammar(self, prompt_tail: str, answer: str | None, tools: ToolUse | None) -> str | None:
        """Returns the whole output's grammar. `answer` is that of the response format, if any.

        It compiles schemas, so it blocks.
        """
        state = self._reasoning_state(prompt_tail)
        lark = Lark(self._marker_tokens)
        if tools and (tools.enforced or answer):
            rule = calls_rule(lark, self.tool_format, tools, answer)
        elif answer and self.tool_format.framed_answer:
            rule = self.tool_format.framed_answer(lark, answer)
        elif answer and state is not ReasoningState.OVER:
            rule = lark.grammar(answer)
        else:
            return answer
        if self.reasoning and state is not ReasoningState.OVER:
            rule = f"{reasoning_rule(lark, self.reasoning, state)} {rule}"
        return lark.finish(rule)

    def history(self, messages: list[Message]) -> list[Message]:
        """Returns the messages with their past calls in a form that the template renders."""
        if (
            self.reasoning
            and self.reasoning.in_content
            and "reasoning_content" not in self._template
        ):
            messages = [with_thought_in_content(each, self.reasoning) for each in messages]
        if self.tool_format.history:
            return self.tool_format.history(messages)
        return [adapt(message, self.tool_format, self._template) for message in messages]

    def nearest_effort(self, effort: str) -> str:
        """Returns the reasoning_effort to tell the model, given the request's."""
        return self.reasoning.efforts.get(effort, effort) if self.reasoning else effort

    def without_thought(self, prompt: str) -> str:
        """Closes a thought that the prompt has opened, for a template with no switch of its own."""
        if self.reasoning and self._reasoning_state(prompt) is ReasoningState.OPEN:
            return f"{prompt}\n{self.reasoning.closers[0]}\n\n"
        return prompt

    def _reasoning_state(self, prompt_tail: str) -> ReasoningState:
        return self.reasoning.state_after(prompt_tail) if self.reasoning else ReasoningState.OVER


def check_parsers(tool_parser: str | None, reasoning_parser: str | None) -> None:
    """Refuses an unknown name, which needs no model."""
    _choose(FORMATS, "", tool_parser, "--tool-call-parser")
    if reasoning_parser != "none":
        _choose(STYLES, "", reasoning_parser, "--reasoning-parser")


def _choose(kinds: Sequence[_Kind], template: str, name: str | None, flag: str) -> _Kind | None:
    """Picks the first kind that has this name and whose sign is in the template.

    If no sign is there, it picks the last kind with the name, or None if no name is given.
    """
    fitting = [kind for kind in kinds if not name or name in kind.names]
    if not fitting:
        known = ", ".join(sorted({each for kind in kinds for each in kind.names}))
        raise SetupError(
            f"{flag} {name} is not supported. Choose from {known}, "
            "or leave the flag out to go by the chat template."
        )
    shown = (kind for kind in fitting if kind.template_sign and kind.template_sign in template)
    return next(shown, fitting[-1] if name else None)
