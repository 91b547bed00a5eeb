"""Decides which streams get a draft in a step, and how long it is."""

import itertools
from collections import abc
from collections.abc import Callable
from weakref import WeakKeyDictionary

from decode_node.scheduling.sequence import S, Sequence
from decode_node.speculation.config import SpeculativeConfig
from decode_node.speculation.lookup import NgramLookup
from kvrelay.internal.scheduling.cost import Cost

# A drafted row costs more than the prompt's row that `Cost` describes: it has logits, and its
# attention is not shared with its neighbours.
_ROW_COST = 2
_LEAST_CHANCE = 0.3


class Drafter:
    def __init__(self, config: SpeculativeConfig, cost: Callable[[], Cost]) -> None:
        self._config = config
        self._cost = cost
        self._lookups: WeakKeyDictionary[Sequence, NgramLookup] = WeakKeyDictionary()

    def drafts(self, batch: abc.Sequence[tuple[S, int]]) -> dict[S, list[int]]:
        """Guesses the next tokens of each stream in the batch, where that is likely to pay."""
        streams = [stream for stream, _ in batch]
        if len(streams) > (self._config.disable_by_batch_size or len(streams)):
            return {}
        if any(stream.tokens_left > 1 for stream in streams):
            return {}  # a prompt has taken what the step can spare
        chance = self._break_even(streams)
        if chance >= 1:
            return {}
        return {stream: self._draft(stream, chance) for stream in streams}

    def _break_even(self, streams: abc.Sequence[Sequence]) -> float:
        """Returns the chance of being accepted at which a drafted token pays for its row.

        It saves its stream's part of a step. That is much more than a row while a step's time goes
        on reading the weights, and no more once the batch is large.
        """
        cost = self._cost()
        rows = sum(cost.seconds(s.num_computed, s.num_computed + 1) - cost.fixed for s in streams)
        return max(_ROW_COST * rows / (cost.fixed + rows), _LEAST_CHANCE)

    def _draft(self, stream: Sequence, chance: float) -> list[int]:
        config = self._config
        lookup = self._lookups.get(stream)
        if lookup is None:
            lookup = NgramLookup(config.prompt_lookup_min, config.prompt_lookup_max)
            self._lookups[stream] = lookup
        lookup.follow(stream.tokens)
        # It stays in the block that the stream is filling, which is its own and in no cache. So it
        # needs nothing of the scheduler. And a step draws one token more than it accepts.
        end = min(stream.block_table.end, stream.max_length - 1)
        count = min(config.num_speculative_tokens, end - len(stream.tokens))
        while count and lookup.hit_rate**count < chance:
            count -= 1
        return list(itertools.takewhile(lambda t: t not in stream.stop_tokens, lookup.guess(count)))
