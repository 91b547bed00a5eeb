"""Follows a grammar through a sequence's output, and says which tokens may come next."""

import copy
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from kvrelay.internal.grammar.compiler import GrammarError, Grammars


class GrammarGuide:
    allowed: NDArray[np.bool_]  # [vocabulary], never all False
    ended: bool  # the output is complete, and no text can follow

    def __init__(
        self, grammars: Grammars, grammar: str, stops: Sequence[int], output: Sequence[int]
    ) -> None:
        """Compiles the grammar, which is slow, and follows it through the output so far.

        Here and below, any fault is a GrammarError.
        """
        self._matcher = grammars.compile(grammar)
        self._vocab_size = grammars.vocab_size
        self._eos = [id_ for id_ in grammars.tokenizer.eos_tokens if id_ < self._vocab_size]
        self._stops = list(stops)
        for token in output:  # one by one, because llguidance holds the GIL for this
            self._matcher.consume_token(token)
        self._look_ahead()

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._look_ahead()

    def fork(self) -> "GrammarGuide":
        """Returns a copy for trying a draft. llguidance cannot roll back in every grammar."""
        fork = copy.copy(self)
        fork._matcher = self._matcher.deep_copy()
        return fork

    def _look_ahead(self) -> None:
        """Sets `allowed` and `ended` for the next token."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        if self._matcher.is_error():
            raise GrammarError.of(self._matcher)
        allowed = np.unpackbits(bits, count=self._vocab_size, bitorder="little").view(np.bool_)
        self.ended = False
        if self._matcher.is_accepting():
            # llguidance knows the model's EOS tokens, but each request has its own way to stop.
            allowed[self._eos] = False
            self.ended = not allowed.any()
            allowed[self._stops or (self._eos if self.ended else [])] = True
        if not allowed.any():
            raise GrammarError("No token can follow it.")
        self.allowed = allowed
