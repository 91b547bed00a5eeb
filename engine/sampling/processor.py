"""Says how each of one sequence's rows of logits is to be edited.

All that it knows follows from the params and the tokens, so any node can rebuild it in mid-stream.
"""

import contextlib
import copy
import math
from collections.abc import Sequence

from engine.sampling.edits import LogitsEdit, Truncation
from engine.sampling.guide import GrammarGuide
from engine.sampling.params import LogitsParams
from engine.sampling.penalties import Penalties
from kvrelay.internal.grammar.compiler import GrammarError


class LogitsProcessor:
    def __init__(
        self,
        params: LogitsParams,
        temperature: float,
        vocab_size: int,
        prompt: Sequence[int],
        output: Sequence[int],
        guide: GrammarGuide | None = None,
    ) -> None:
        self._penalties = Penalties.of(params, params.stops_below(vocab_size), prompt, output)
        self._guide = guide
        self._length = len(output)
        self._truncation = Truncation()
        if temperature:  # the likeliest token survives any truncation
            # p >= min_p * max(p), in terms of the logits before they are divided by temperature.
            gap = -temperature * math.log(params.min_p) if params.min_p else math.inf
            self._truncation = Truncation(params.top_k if params.top_k < vocab_size else 0, gap)
        self.ended = False  # by the grammar

    @property
    def idle(self) -> bool:
        """Whether it will never again change a logit."""
        params = self._penalties.params
        penalised = params.penalises or params.logit_bias or self._length < params.min_tokens
        return not (penalised or self._guide or self._truncation != Truncation())

    def next_edit(self) -> LogitsEdit:
        """Returns the edit for the next token."""
        penalties = self._penalties
        allowed = self._guide.allowed if self._guide else None
        return LogitsEdit(penalties.ids, penalties.terms(self._length), allowed, self._truncation)

    def edits(self, draft: Sequence[int] = ()) -> list[LogitsEdit]:
        """Returns the edit for the next token, and one more after each token of the draft.

        It stops where the grammar rules the draft out, and changes nothing.
        """
        edits = [self.next_edit()]
        if not draft:
            return edits
        fork = self.fork()
        guide = fork._guide
        with contextlib.suppress(GrammarError):  # the request's only if it draws these tokens
            for token in draft:
                if guide and (guide.ended or not guide.allowed[token]):
                    break
                fork.advance(token)
                edits.append(fork.next_edit())
        return edits

    def fork(self) -> "LogitsProcessor":
        """Returns a copy for trying a draft."""
        fork = copy.copy(self)
        fork._guide = self._guide and self._guide.fork()
        return fork

    def advance(self, token: int) -> None:
        """Takes in a sampled token that is no stop token. Raises GrammarError."""
        self._penalties = self._penalties.after(token)
        self._length += 1
        if self._guide:
            if not self._guide.ended:
                self._guide.advance(token)
            self.ended = self._guide.ended
