"""The method `ngram`: a draft is what followed the stream's last few tokens before."""

import itertools
from collections.abc import Callable, Collection, Mapping

from decode_node.speculation.config import NgramConfig
from decode_node.speculation.drafter import Drafter, LiveStream
from decode_node.speculation.lookup import NgramLookup
from kvrelay.internal.scheduling.cost import Cost

# A drafted row costs more than the prompt's row that `Cost` describes, since it has logits.
_ROW_COST = 2
_LEAST_CHANCE = 0.3


class NgramDrafter(Drafter):
    def __init__(self, config: NgramConfig, cost: Callable[[], Cost]) -> None:
        self._config = config
        self._cost = cost
        self._lookups: dict[LiveStream, NgramLookup] = {}

    def propose(self, limits: Mapping[LiveStream, int]) -> dict[LiveStream, list[int]]:
        chance = self._break_even(limits)
        if chance >= 1:
            return {}
        return {stream: self._draft(stream, limit, chance) for stream, limit in limits.items()}

    def accept(self, stream: LiveStream) -> None:
        """Does nothing: a lookup checks its guesses as it follows the stream, drafted or not."""

    def release(self, stream: LiveStream) -> None:
        self._lookups.pop(stream, None)

    def _break_even(self, streams: Collection[LiveStream]) -> float:
        """Returns the chance of being accepted at which a drafted token pays for its row.

        It saves its stream's part of a step. That is much more than a row while a step's time goes
        on reading the weights, and no more once the batch is large.
        """
        cost = self._cost()
        rows = sum(cost.seconds(len(s.tokens) - 1, len(s.tokens)) - cost.fixed for s in streams)
        return max(_ROW_COST * rows / (cost.fixed + rows), _LEAST_CHANCE)

    def _draft(self, stream: LiveStream, count: int, chance: float) -> list[int]:
        lookup = self._lookups.get(stream)
        if lookup is None:
            lookup = NgramLookup(self._config.prompt_lookup_min, self._config.prompt_lookup_max)
            self._lookups[stream] = lookup
        lookup.follow(stream.tokens)
        while count and lookup.hit_rate**count < chance:
            count -= 1
        return list(itertools.takewhile(lambda t: t not in stream.stop_tokens, lookup.guess(count)))
