"""Says how each of one sequence's rows of logits is to be edited.

All that it knows follows from the params and the tokens, so any node can rebuild it in mid-stream.
"""

import contextlib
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

    def edits(self, draft: Sequence[int] = ()) -> list[LogitsEdit]:
        """Returns the edit for the next token, and one more after each token of the draft.

        It stops where the grammar rules the draft out, and changes nothing.
        """
        penalties = self._penalties
        guide = self._guide
        edits = [self._edit(penalties, guide, self._length)]
        if guide and draft:
            guide = guide.fork()
        with contextlib.suppress(GrammarError):  # the request's only if it draws these tokens
            for token in draft:
                if guide:
                    if guide.ended or not guide.allowed[token]:
                        break
                    guide.advance(token)
                penalties = penalties.after(token)
                edits.append(self._edit(penalties, guide, self._length + len(edits)))
        return edits

    def advance(self, token: int) -> None:
        """Takes in a sampled token that is no stop token. Raises GrammarError."""
        self._penalties = self._penalties.after(token)
        self._length += 1
        if self._guide:
            if not self._guide.ended:
                self._guide.advance(token)
            self.ended = self._guide.ended

    def _edit(self, penalties: Penalties, guide: GrammarGuide | None, length: int) -> LogitsEdit:
        return LogitsEdit(
            penalties.ids,
            penalties.terms(length),
            guide.allowed if guide else None,
            self._truncation,
        )
