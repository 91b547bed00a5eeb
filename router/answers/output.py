"""Turns a decode node's token messages into the text that a client sees."""

import json
from collections.abc import Set

from kvrelay.v1.common_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_STOP
from kvrelay.v1.decode_pb2 import Tokens
from router.answers.delta import Delta
from router.answers.detokenizer import Detokenizer
from router.answers.stops import StopChecker
from router.model.dialect import Parser
from router.model.tokenizer import Tokenizer
from router.requests.request import ValidRequest


class OutputProcessor:
    """Detokenises one choice, ends it at a stop string, and parses its reasoning and tool calls.

    It outlives the calls to decode nodes, so a resumed stream has no seam.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        request: ValidRequest,
        index: int = 0,
        parser: Parser | None = None,
        markers: Set[int] = frozenset(),
    ) -> None:
        """`markers` are the special tokens that the parser must see."""
        options = request.options
        self._options = options
        preceding = request.prompt_token_ids if request.continues_prompt else ()
        visible_special_ids = markers if options.skip_special_tokens else tokenizer.special_ids
        # A format holds for the text as the model wrote it, with any space at its start.
        verbatim = bool(options.structured_outputs)
        self._detokenizer = Detokenizer(
            tokenizer, preceding, visible_special_ids, keep_first_space=verbatim
        )
        self._tokenizer = tokenizer
        self._stop_checker = StopChecker([stop for stop in options.stop if stop])
        self._hidden_token_ids = (
            frozenset() if options.include_stop_str_in_output else request.stop_token_ids
        )
        self._index = index
        self._parser = parser
        self._arguments: list[str] = []  # of the latest call
        self._num_characters = 0
        self.num_output_tokens = 0
        self.reasoning_tokens = 0  # to the end of the last message with reasoning in it

    def push(self, tokens: Tokens) -> Delta:
        """Returns what one message of the decode node adds to the answer."""
        if self._options.max_tokens == 0:
            return Delta(self._index, "", finish_reason=FINISH_REASON_LENGTH)
        delta = self._detokenize(tokens)
        if self._parser:
            self._parse(self._parser, delta)
        return delta

    def _detokenize(self, tokens: Tokens) -> Delta:
        """Returns the tokens' text up to any stop string. The parser keeps the reasoning."""
        checker = self._stop_checker
        parser = self._parser
        options = self._options
        text = ""
        offsets = []
        # Token by token, so that usage ends at a stop string however the node grouped them.
        for token_id in tokens.token_ids:
            piece = "" if token_id in self._hidden_token_ids else self._detokenizer.push(token_id)
            offsets.append(self._num_characters)
            self._num_characters += len(piece)
            self.num_output_tokens += 1
            answer = parser.take_thought(piece) if parser else piece
            if self.num_output_tokens <= options.min_tokens:
                text += answer
            elif piece:
                text += checker.push(answer)
            else:
                text += self._check_skipped(token_id)
            if checker.found:
                break
        if tokens.finish_reason and not checker.found:
            piece = self._detokenizer.flush()
            text += checker.push(parser.take_thought(piece, last=True) if parser else piece)
            text += checker.flush()

        ids = tokens.token_ids[: len(offsets)]
        logprobs = tokens.logprobs[: len(offsets)]
        delta = Delta(self._index, text, ids, offsets, logprobs, tokens.finish_reason)
        if checker.found:
            delta.finish_reason = FINISH_REASON_STOP
            delta.stop = checker.found
            if options.include_stop_str_in_output:
                delta.text += checker.found
        elif delta.finish_reason and ids and ids[-1] in options.stop_token_ids:
            delta.stop = ids[-1]
        return delta

    def _check_skipped(self, token_id: int) -> str:
        """Lets a stop string match a special token that has no text. Returns the text set free."""
        is_skipped = token_id in self._tokenizer.special_ids
        is_thinking = self._parser is not None and self._parser.is_thinking
        if not is_skipped or is_thinking or token_id in self._hidden_token_ids:
            return ""
        return self._stop_checker.push_unseen(self._tokenizer.spelling(token_id) or "")

    def _parse(self, parser: Parser, delta: Delta) -> None:
        """Gives the delta its reasoning, and moves the tool calls out of its text."""
        parsed = parser.push_answer(delta.text, last=bool(delta.finish_reason))
        delta.reasoning = parsed.reasoning
        delta.text = parsed.text
        delta.calls = parsed.calls
        if delta.reasoning:
            self.reasoning_tokens = self.num_output_tokens
        for call in delta.calls:
            if call.name:
                self._arguments.clear()
            self._arguments.append(call.arguments)
        cut_short = delta.stop is not None and not _is_json("".join(self._arguments))
        delta.called_tools = bool(self._arguments) and not cut_short


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True
