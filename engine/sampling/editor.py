"""Says how each of one sequence's rows of logits is to be edited.

All that it knows follows from the rules and the tokens, so any node can rebuild it in mid-stream.
"""

import contextlib
import math
from collections.abc import Sequence

from engine.sampling.edits import Cut, Edit
from engine.sampling.guide import Guide
from engine.sampling.rules import Rules
from engine.sampling.tally import Tally
from kvrelay.internal.grammar.compiler import GrammarError


class Editor:
    def __init__(
        self,
        rules: Rules,
        temperature: float,
        vocab_size: int,
        prompt: Sequence[int],
        output: Sequence[int],
        guide: Guide | None = None,
    ) -> None:
        self._tally = Tally.of(rules, rules.stops_below(vocab_size), prompt, output)
        self._guide = guide
        self._length = len(output)
        self._cut = Cut()
        if temperature:  # the likeliest token survives any cut
            # p >= min_p * max(p), in terms of the logits before they are divided by temperature.
            gap = -temperature * math.log(rules.min_p) if rules.min_p else math.inf
            self._cut = Cut(rules.top_k if rules.top_k < vocab_size else 0, gap)
        self.ended = False  # by the grammar

    @property
    def idle(self) -> bool:
        """Whether it will never again change a logit."""
        rules = self._tally.rules
        counts = rules.penalises or rules.logit_bias or self._length < rules.min_tokens
        return not (counts or self._guide or self._cut != Cut())

    def edits(self, draft: Sequence[int] = ()) -> list[Edit]:
        """For the next token, and for the one after each token of a draft that is worth trying."""
        tally, guide = self._tally, self._guide
        edits = [self._edit(tally, guide, self._length)]
        if guide and draft:
            guide = guide.fork()
        with contextlib.suppress(GrammarError):  # the request's only if it draws these tokens
            for token in draft:
                if guide:
                    if guide.ended or not guide.allowed[token]:
                        break
                    guide.advance(token)
                tally = tally.after(token)
                edits.append(self._edit(tally, guide, self._length + len(edits)))
        return edits

    def advance(self, token: int) -> None:
        """The token was drawn, and is no stop token. Raises GrammarError."""
        self._tally = self._tally.after(token)
        self._length += 1
        if guide := self._guide:
            if not guide.ended:
                guide.advance(token)
            self.ended = guide.ended

    def _edit(self, tally: Tally, guide: Guide | None, length: int) -> Edit:
        return Edit(tally.ids, tally.terms(length), guide.allowed if guide else None, self._cut)
