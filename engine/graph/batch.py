"""The rows of one step: some new tokens of each of several sequences, laid end to end."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import xxhash
from torch import Tensor

from engine.graph.cache_layout import ZERO_STATE, StateSlots

# Dividing by a lower temperature could overflow, and the draw would be the likeliest token anyway.
_LOWEST_TEMPERATURE = 1e-5
# Above this the draw is as good as uniform, and a ban that is a finite penalty would wear thin.
_HIGHEST_TEMPERATURE = 1e6
# What a GPU samples from a row whose logits are not finite.
NO_TOKEN = -1
# The adapter number of a row that has no adapter.
BASE_MODEL = 0


class SamplingParams(NamedTuple):
    """How a sequence's tokens are sampled."""

    temperature: float = 0.0
    top_p: float = 1.0
    seed: int = 0
    choice: int = 0

    @property
    def effective_temperature(self) -> float:
        """The temperature, kept within what the kernels can divide by. 0 is greedy."""
        if self.temperature < _LOWEST_TEMPERATURE:
            return 0.0
        return min(self.temperature, _HIGHEST_TEMPERATURE)

    def noise_key(self, position: int) -> int:
        """Seeds the noise of the token at `position`.

        It depends on nothing else, so a stream draws the same on any node and in any batch.
        """
        return xxhash.xxh3_64_intdigest((self.choice << 32 | position).to_bytes(8), self.seed)


class Entry(NamedTuple):
    """One sequence's share of a batch."""

    tokens: Sequence[int]
    first: int  # the position of tokens[0]; the KV before it is in the cache
    table: Sequence[int]  # [block, column], the units of the cache that hold the sequence
    sampling: SamplingParams | None = None  # if set, a token is sampled after the last one
    logit_rows: int = 1  # how many of the last rows are sampled, if any are
    state: StateSlots | None = None  # for a model with recurrent layers
    adapter: int = BASE_MODEL  # the number of its LoRA adapter
    rope_shift: int = 0  # added to its positions for RoPE. M-RoPE's pictures make it negative


class Batch:
    def __init__(
        self, entries: Sequence[Entry], table_columns: int = 1, states: Tensor | None = None
    ) -> None:
        """A table has several columns if a unit of the cache holds only some of the layers.

        `states` is the float32 [slot, float] that the entries' state slots index.
        """
        self.table_columns = table_columns
        starts = [0, *itertools.accumulate(len(entry.tokens) for entry in entries)]
        self.tokens = np.array([t for entry in entries for t in entry.tokens], np.int32)  # [row]
        self.adapters = np.array([e.adapter for e in entries for _ in e.tokens], np.int32)  # [row]
        self.starts = np.array(starts, np.int32)  # [sequence + 1], each one's first row
        self.firsts = np.array([entry.first for entry in entries], np.int32)  # [sequence]
        self.rope_shifts = np.array([e.rope_shift for e in entries], np.int32)  # [sequence]
        self.tables = np.zeros((len(entries), max(len(e.table) for e in entries)), np.int32)
        for table, entry in zip(self.tables, entries, strict=True):
            table[: len(entry.table)] = entry.table

        self.states = states
        if states is not None:
            self.state_sources = np.zeros(len(entries), np.int32)  # [sequence]
            self.state_targets = np.full(len(self), ZERO_STATE, np.int32)  # [row], where it has one
            for index, entry in enumerate(entries):
                assert entry.state
                self.state_sources[index] = entry.state.source
                for position, slot in entry.state.targets.items():
                    self.state_targets[starts[index] + position - entry.first - 1] = slot

        rows = []
        temperatures = []
        top_ps = []
        keys = []
        for entry, end in zip(entries, starts[1:], strict=True):
            if sampling := entry.sampling:
                for back in reversed(range(entry.logit_rows)):
                    rows.append(end - 1 - back)
                    temperatures.append(sampling.effective_temperature)
                    top_ps.append(sampling.top_p)
                    keys.append(sampling.noise_key(entry.first + len(entry.tokens) - back))
        # Each is [sample]. Running the batch fills `sampled`.
        self.sample_rows = np.array(rows, np.int32)
        self.temperatures = np.array(temperatures, np.float32)
        self.top_ps = np.array(top_ps, np.float32)
        self.noise_keys = np.array(keys, np.uint64)
        self.sampled = np.zeros(len(rows), np.int32)

    def advance(self, samplings: Sequence[SamplingParams]) -> None:
        """Replaces each sequence's one token by the one that was sampled after it."""
        for index, sampling in enumerate(samplings):
            position = self.firsts.item(index) + 1
            self.tokens[index] = self.sampled.item(index)
            self.firsts[index] = position
            self.noise_keys[index] = sampling.noise_key(position + 1)
        if self.states is not None:
            self.state_sources[:] = self.state_targets

    def __len__(self) -> int:
        return len(self.tokens)
