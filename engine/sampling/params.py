"""A request's settings for its logits. decode.proto says what each means."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

# Far beyond any use, and small enough that no sum of them overflows.
_LARGEST = 1e6


@dataclass(frozen=True, kw_only=True)
class LogitsParams:
    top_k: int = 0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    min_tokens: int = 0
    stop_tokens: frozenset[int] = frozenset()

    @property
    def penalises(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)

    def stops_below(self, vocab_size: int) -> list[int]:
        """Lists the stop tokens that the model can draw."""
        return sorted(id_ for id_ in self.stop_tokens if id_ < vocab_size)

    def fault(self, vocab_size: int) -> str | None:
        """Says which setting is out of range, if any."""
        if not 0 <= self.min_p <= 1:
            return "min_p must be from 0 to 1."
        if not 0 < self.repetition_penalty < math.inf:
            return "repetition_penalty must be above 0, and finite."
        terms = (self.presence_penalty, self.frequency_penalty, *self.logit_bias.values())
        if not all(abs(term) <= _LARGEST for term in terms):
            return f"Penalties and logit_bias must be within {_LARGEST:,.0f} of 0."
        if max(self.logit_bias, default=0) >= vocab_size:
            return f"The token ids of logit_bias must be below {vocab_size}."
        return None
